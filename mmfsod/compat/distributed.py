"""mmengine's `init_dist` and DDP wrapper call CUDA even on gloo, so the process group is started here."""

import atexit
import os
import subprocess
from datetime import timedelta
from functools import reduce

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmfsod.errors import UserError

# The other ranks wait this long while rank 0 scores a large test set.
TIMEOUT = timedelta(hours=2)


def get_local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def join_process_group(launcher: str) -> int:
    """Join the process group started by torchrun or, if `launcher` is "slurm", by srun. Returns the rank."""
    if launcher == "slurm":
        _export_slurm_ranks()
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return 0
    if not dist.is_initialized():
        device = get_local_device()
        if device.type == "cuda":
            if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count():
                raise UserError(
                    f"Start at most one process per GPU; this node has {torch.cuda.device_count()}."
                )
            torch.cuda.set_device(device)
            dist.init_process_group("nccl", timeout=TIMEOUT, device_id=device)
        else:
            dist.init_process_group("gloo", timeout=TIMEOUT)
    return dist.get_rank()


def leave_process_group_at_exit() -> None:
    """Destroy the process group at exit. A failed rank must not call this: NCCL would wait for its peers."""
    if dist.is_initialized():
        atexit.unregister(dist.destroy_process_group)
        atexit.register(dist.destroy_process_group)


def _export_slurm_ranks() -> None:
    if "SLURM_PROCID" not in os.environ:
        raise UserError("--launcher slurm works under srun only. Start it with tools/slurm_train.sh.")
    for name, slurm_name in {"RANK": "PROCID", "WORLD_SIZE": "NTASKS", "LOCAL_RANK": "LOCALID"}.items():
        os.environ[name] = os.environ[f"SLURM_{slurm_name}"]
    os.environ.setdefault("MASTER_PORT", os.environ.get("PORT", "29500"))
    if "MASTER_ADDR" not in os.environ:
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_NODELIST"]]
        os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]


def wrap_distributed_model(model: nn.Module) -> nn.Module:
    """Wrap `model` in DistributedDataParallel if a process group exists."""
    if not dist.is_initialized():
        return model
    device = get_local_device()
    device_ids = [device.index] if device.type == "cuda" else None
    model = DistributedDataParallel(
        model, device_ids, forward_sync_buffers=False, gradient_as_bucket_view=True
    )
    if device.type == "cpu":
        model.register_comm_hook(None, _mean_in_rank_order)
    return model


def _mean_in_rank_order(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average gradients in rank order. gloo's order depends on DDP's buckets, which change on resuming."""
    gradients = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]
    dist.all_gather(gradients, bucket.buffer())
    mean: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    mean.set_result(reduce(torch.add, gradients) / len(gradients))
    return mean
