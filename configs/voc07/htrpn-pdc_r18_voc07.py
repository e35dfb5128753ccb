"""HTRPN with PDC at reduced scale."""

_base_ = ["htrpn_r18_voc07.py", "../_base_/methods/pdc.py"]
