"""Backbones and the loading of pretrained weights."""

from mmfsod.models.backbones.base import Backbone, Pretrained
from mmfsod.models.backbones.resnet import ResNetBackbone
from mmfsod.models.backbones.timm_backbone import TimmBackbone
from mmfsod.models.backbones.vit import ViTBackbone

__all__ = ["Backbone", "Pretrained", "ResNetBackbone", "TimmBackbone", "ViTBackbone"]
