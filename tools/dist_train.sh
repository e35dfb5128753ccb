#!/usr/bin/env bash
# `mmfsod train` on NPROC processes. dist_run.sh documents multi-node runs.
if [[ ! $2 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 CONFIG NPROC [options]" >&2
    exit 2
fi
exec bash "$(dirname "$0")/dist_run.sh" "$2" train "$1" "${@:3}"
