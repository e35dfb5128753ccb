#!/usr/bin/env bash
# `mmfsod test` on NPROC processes. dist_run.sh documents multi-node runs.
if [[ ! $3 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 CONFIG MODEL NPROC [options]" >&2
    exit 2
fi
exec bash "$(dirname "$0")/dist_run.sh" "$3" test "$1" "$2" "${@:4}"
