"""Readers and writers for the label formats of annotation tools."""

from mmfsod.data.formats.dataset import Dataset
from mmfsod.data.formats.load import load_dataset
from mmfsod.data.formats.parsing import make_unknown_class_error

__all__ = ["Dataset", "load_dataset", "make_unknown_class_error"]
