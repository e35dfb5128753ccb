"""Metrics, prediction files and result tables. This package does not import torch."""

from mmfsod.evaluation.metrics import evaluate, format_metrics
from mmfsod.evaluation.predictions import read_predictions, write_predictions

__all__ = ["evaluate", "format_metrics", "read_predictions", "write_predictions"]
