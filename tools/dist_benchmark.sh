#!/usr/bin/env bash
# `mmfsod benchmark` on NPROC processes. dist_run.sh documents multi-node runs.
if [[ ! $2 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 RECIPE NPROC [options]" >&2
    exit 2
fi
exec bash "$(dirname "$0")/dist_run.sh" "$2" benchmark "$1" "${@:3}"
