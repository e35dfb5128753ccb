# Sourced by the launchers, so that they run this checkout from any directory, installed or not.
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH}
# The Python that PYTHON names, else that of an active environment, else the one that `make` has set up.
if [[ -z ${VIRTUAL_ENV:-}${CONDA_PREFIX:-} && -x $checkout/.venv/bin/python ]]; then
    PYTHON=${PYTHON:-$checkout/.venv/bin/python}
fi
PYTHON=${PYTHON:-python3}
