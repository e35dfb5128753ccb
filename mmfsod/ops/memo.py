"""Memoization of values derived from weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Memo:
    """Caches the last result of `compute(*tensors, dtype)` until a tensor changes or a gradient is required.

    Like autograd, it detects every in-place change except those made through `.data`.
    """

    def __init__(self, compute: Callable[..., Any]) -> None:
        self.compute = compute
        self.key: object = None

    def __call__(self, *tensors: Tensor, dtype: torch.dtype) -> Any:
        needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        # Inference tensors have no version counter.
        if needs_gradient or torch.jit.is_tracing() or any(tensor.is_inference() for tensor in tensors):
            self.key = None
            return self.compute(*tensors, dtype)
        key = dtype, [(tensor.data_ptr(), tensor._version) for tensor in tensors]
        if key != self.key:
            with torch.inference_mode(False), torch.no_grad():  # Training may use the result next.
                self.result = self.compute(*tensors, dtype)
            # The references prevent other tensors from reusing the addresses in `key`.
            self.key, self.sources = key, [tensor.detach() for tensor in tensors]
        return self.result
