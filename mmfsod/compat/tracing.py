"""Replacements for the calls that torch's ONNX tracer cannot translate, or would fix to the example's size.

While it traces, the entries of a tensor's shape are tensors themselves.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class TraceableCalls(TorchFunctionMode):
    """Within this mode, the torch functions in `REPLACEMENTS` are replaced by traceable equivalents."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return REPLACEMENTS.get(func, func)(*args, **kwargs or {})


def _new_tensor(like: Tensor, data: Any, dtype: torch.dtype | None = None) -> Tensor:
    if isinstance(data, Sequence) and data:
        return torch.stack([_new_tensor(like, item, dtype) for item in data])
    return (data if isinstance(data, Tensor) else torch.tensor(data)).to(dtype or like.dtype)


def _unflatten(tensor: Tensor, dim: int, sizes: Sequence[Any]) -> Tensor:
    """Resolve a size of -1 explicitly, since `reshape` cannot infer it for an empty tensor."""
    dim %= tensor.ndim
    known_size = math.prod(size for size in sizes if not (isinstance(size, int) and size < 0))
    sizes = [
        tensor.shape[dim] // known_size if isinstance(size, int) and size < 0 else size for size in sizes
    ]
    return tensor.reshape(*tensor.shape[:dim], *sizes, *tensor.shape[dim + 1 :])


def _interpolate(maps: Tensor, size: Any = None, scale_factor: Any = None, **options: Any) -> Tensor:
    """Position embeddings are resampled bicubically, to sizes known at run time: a matrix for each axis."""
    if options.get("mode") != "bicubic" or options.get("align_corners"):
        return F.interpolate(maps, size, scale_factor, **options)

    def compute_axis_matrix(axis: int) -> Tensor:
        source: Any = torch.scalar_tensor(maps.shape[2 + axis])
        target: Any = torch.scalar_tensor(size[axis]) if size else (source * scale_factor[axis]).floor()
        step = source / target if size else source.new_ones(()) / scale_factor[axis]
        positions = torch.arange(source.long() + 4).float() - 2
        x = (positions + 0.5 - (torch.arange(target.long()).float()[:, None] + 0.5) * step).abs()
        if options.get("antialias"):
            a, x = -0.5, x / step.clamp(min=1)
        else:  # Taps beyond the edge repeat it.
            a, positions = -0.75, torch.minimum(positions.clamp(min=0), source - 1)
        x = x.clamp(max=2)
        weights = torch.where(x < 1, ((a + 2) * x - a - 3) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a)
        weights = weights @ (positions[:, None] == torch.arange(source.long()).float()).float()
        return weights / weights.sum(1, keepdim=True)

    return compute_axis_matrix(0) @ maps @ compute_axis_matrix(1).T


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    Tensor.new_tensor: _new_tensor,
    Tensor.unflatten: _unflatten,
    Tensor.mT.__get__: lambda tensor: tensor.transpose(-2, -1),  # type: ignore[attr-defined]
    F.interpolate: _interpolate,
    torch.sym_min: lambda a, b: torch.minimum(
        *(x if isinstance(x, Tensor) else torch.tensor(x) for x in (a, b))
    ),
    # The graph takes one image, so there is nothing to pad.
    torch._C._nn.pad_sequence: lambda tensors, *padding: torch.stack(list(tensors)),
}
