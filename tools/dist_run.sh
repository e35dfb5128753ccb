#!/usr/bin/env bash
# Runs `mmfsod COMMAND ...` as NPROC processes on this node, through torchrun.
# For multi-node runs, start it on each node with NNODES, NODE_RANK, MASTER_ADDR and PORT.
set -euo pipefail
if [[ $# -lt 2 || ! $1 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 NPROC train|test|benchmark [arguments]" >&2
    exit 2
fi
processes=$1
source "$(dirname "$0")/environment.sh"

# The processes share the cores. torchrun would give each one thread, and warn about it.
cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > processes ? cores / processes : 1))}

exec "$PYTHON" -m torch.distributed.run \
    --nproc-per-node="$processes" --nnodes="${NNODES:-1}" --node-rank="${NODE_RANK:-0}" \
    --master-addr="${MASTER_ADDR:-127.0.0.1}" --master-port="${PORT:-29500}" \
    -m mmfsod "${@:2}" --launcher pytorch
