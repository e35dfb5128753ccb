"""Validation of a label set before a run starts."""

from mmfsod.data.records import LabelSet
from mmfsod.errors import UserError


def validate_images(labels: LabelSet) -> None:
    """Raise `UserError` if `labels` has no image, or if an image file is missing."""
    if not labels.records:
        raise UserError("There is no labelled image. Check the data root and the class names.")
    if missing := [record.path for record in labels.records if not record.path.is_file()]:
        raise UserError(f"{len(missing)} labelled images are missing, such as {missing[0]}. Restore them.")
