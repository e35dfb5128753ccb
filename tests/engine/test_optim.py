import pytest
import torch
from torch.overrides import TorchFunctionMode

from mmfsod.engine.optim.muon import TimmMuon
from mmfsod.ops import precision


class DtypeRecorder(TorchFunctionMode, set):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.add(getattr(result, "dtype", None))
        return result


@pytest.mark.parametrize("native", [True, False])
def test_muon_step_in_native_dtype_follows_polar_factor(monkeypatch, native):
    monkeypatch.setattr(precision, "has_native_bfloat16", lambda device: native)
    weight = torch.nn.Parameter(torch.zeros(8, 16))
    weight.grad = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(weight.grad, full_matrices=False)
    optimizer = TimmMuon([weight], lr=1.0)
    with DtypeRecorder() as dtypes:
        optimizer.step()
    assert torch.cosine_similarity(-weight.flatten(), (left @ right).flatten(), dim=0) > 0.98
    assert (torch.bfloat16 in dtypes) == native
