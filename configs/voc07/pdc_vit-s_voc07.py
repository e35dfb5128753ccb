"""PDC on imTED at reduced scale."""

_base_ = ["imted_vit-s_voc07.py", "../_base_/methods/pdc.py"]
