"""timm's Muon optimizer, in a dtype that is native to the device."""

from functools import partial
from typing import Any

from mmengine.registry import OPTIMIZERS
from timm.optim import muon

from mmfsod.compat.attributes import replace_attributes
from mmfsod.ops.precision import select_compute_dtype


@OPTIMIZERS.register_module()
class TimmMuon(muon.Muon):
    """Orthogonalizes the momentum of each weight matrix, and applies AdamW to other tensors."""

    def step(self, closure: Any = None) -> Any:
        # timm always orthogonalizes in bfloat16, which is slow where it is emulated.
        dtype = select_compute_dtype("auto", self.param_groups[0]["params"][0].device)
        orthogonalize = partial(muon.zeropower_via_newtonschulz, dtype=dtype)
        with replace_attributes(muon, zeropower_via_newtonschulz=orthogonalize):
            return super().step(closure)
