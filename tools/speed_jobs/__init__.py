"""The jobs of tools/speed.py, one per module, and their shared utilities."""

import os

# The default availability check initializes CUDA, after which forking is unsafe.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

import mmfsod.compat  # noqa: F401
