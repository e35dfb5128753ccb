#!/usr/bin/env bash
# Creates the virtual environment at $1, with $PYTHON or else the version in .python-version.
set -euo pipefail
venv=$1
version=$(<"$(dirname "$0")/../.python-version")
hint="get it with 'uv python install $version', 'pyenv install $version' or from python.org"

is_supported() {
    "$1" -c "import sys; sys.exit(sys.version_info < (${version/./, }))" 2>/dev/null
}

if [[ -x $venv/bin/pip ]]; then
    is_supported "$venv/bin/python" && exit
    echo "$venv has no working Python $version or later. Delete it, or choose another VENV." >&2
    exit 1
fi

# From /, because pyenv's shims fail in a directory whose .python-version is not installed.
for candidate in ${PYTHON:-"python$version" python3}; do
    if interpreter=$( (cd / && "$candidate" -c "import sys; print(sys.executable)") 2>/dev/null ||
        "$candidate" -c "import sys; print(sys.executable)" 2>/dev/null) && is_supported "$interpreter"; then
        if [[ $("$interpreter" -V) != "Python $version."* ]]; then
            echo "Using $("$interpreter" -V). ONNX export and its tests need Python $version: $hint." >&2
        fi
        exec "$interpreter" -m venv "$venv"
    fi
done
echo "mmfsod needs Python $version or later: $hint." >&2
exit 1
