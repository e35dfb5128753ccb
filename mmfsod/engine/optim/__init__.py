"""Optimizers and parameter groups."""

from mmfsod.engine.optim.layer_decay import LayerDecayConstructor
from mmfsod.engine.optim.muon import TimmMuon

__all__ = ["LayerDecayConstructor", "TimmMuon"]
