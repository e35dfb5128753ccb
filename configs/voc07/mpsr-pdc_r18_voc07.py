"""MPSR with PDC at reduced scale."""

_base_ = ["mpsr_r18_voc07.py", "../_base_/methods/pdc.py"]
