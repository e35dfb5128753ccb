#!/usr/bin/env bash
# `mmfsod train` as a Slurm job, with MMDetection's arguments and variables:
# GPUS (total), GPUS_PER_NODE, CPUS_PER_TASK, SRUN_ARGS and PORT.
set -euo pipefail
if [[ $# -lt 4 ]]; then
    echo "usage: $0 PARTITION JOB_NAME CONFIG WORK_DIR [options]" >&2
    exit 2
fi
source "$(dirname "$0")/environment.sh"
gpus=${GPUS:-8}
per_node=${GPUS_PER_NODE:-$((gpus < 8 ? gpus : 8))}

# SRUN_ARGS is left unquoted, because it holds several arguments.
exec srun --partition="$1" --job-name="$2" --kill-on-bad-exit=1 \
    --ntasks="$gpus" --ntasks-per-node="$per_node" --gres="gpu:$per_node" \
    --cpus-per-task="${CPUS_PER_TASK:-5}" ${SRUN_ARGS:-} \
    "$PYTHON" -u -m mmfsod train "$3" --work-dir "$4" "${@:5}" --launcher slurm
