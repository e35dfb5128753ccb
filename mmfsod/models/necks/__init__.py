"""Feature pyramids over a backbone's last map."""

from mmfsod.models.necks.dilated import DilatedPyramid
from mmfsod.models.necks.simple import SimplePyramid

__all__ = ["DilatedPyramid", "SimplePyramid"]
