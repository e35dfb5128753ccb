"""Selection of the compute dtype for a device."""

import torch

from mmfsod.errors import UserError

PRECISIONS = ("auto", "amp", "float32")


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def select_compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return bfloat16 where it is native, else float32. With `precision="amp"`, older GPUs get float16."""
    if precision not in PRECISIONS:
        raise UserError(f"precision is {precision!r}; choose one of {', '.join(PRECISIONS)}.")
    if precision != "float32" and has_native_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if precision == "amp" and device.type == "cuda" else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return an autocast context for `dtype`, which is disabled for float32."""
    # Without the cache, because a weight first cast under no_grad would be reused with no gradient.
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled=enabled, cache_enabled=False)
