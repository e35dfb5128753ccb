"""Label Studio's labeling configuration: the XML that names a project's image field and labels."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from mmfsod.errors import UserError


class RectangleControl(NamedTuple):
    """A `<RectangleLabels>` tag, and the `<Image>` tag that it refers to."""

    from_name: str
    to_name: str
    data_key: str  # The key of the image's URL in a task's data.
    label_by_class: dict[str, str]


def build_label_config(classes: Sequence[str]) -> str:
    """Return a labeling configuration with one rectangle label for each of `classes`."""
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoomControl="true")
    control = ElementTree.SubElement(view, "RectangleLabels", name="label", toName="image", canRotate="false")
    for name in classes:
        ElementTree.SubElement(control, "Label", value=name)
    ElementTree.indent(view)
    return ElementTree.tostring(view, encoding="unicode") + "\n"


def find_rectangle_control(label_config: str, classes: Sequence[str]) -> RectangleControl:
    """Find the control that can hold the model's boxes.

    Args:
        label_config: The project's XML.
        classes: The model's class names.

    Returns:
        The `<RectangleLabels>` of a single image that has labels for the most classes.
    """
    try:
        view = ElementTree.fromstring(label_config)
    except (ElementTree.ParseError, ValueError) as error:
        raise UserError(f"The labeling configuration is not valid XML ({error}).") from error
    data_keys = {tag.get("name"): tag.get("value", "").removeprefix("$") for tag in view.iter("Image")}
    controls = [
        RectangleControl(tag.get("name", ""), to_name, data_keys[to_name], _match_labels(tag, classes))
        for tag in view.iter("RectangleLabels")
        if data_keys.get(to_name := tag.get("toName", ""))
    ]
    if not any(control.label_by_class for control in controls):
        raise UserError(
            "The labeling configuration has no <RectangleLabels> on an <Image> with a label for any of the "
            f"model's classes ({', '.join(classes)}). GET /label-config returns a suitable one."
        )
    return max(controls, key=lambda control: len(control.label_by_class))


def _match_labels(control: ElementTree.Element, classes: Sequence[str]) -> dict[str, str]:
    """A class matches a label's `value`, `alias` or `predicted_values`. Results must hold the alias."""
    label_by_name: dict[str, str] = {}
    for tag in control.iter("Label"):
        label = tag.get("alias") or tag.get("value", "")
        label_by_name |= {name.strip(): label for name in tag.get("predicted_values", "").split(",")}
        label_by_name |= {tag.get("value", ""): label, label: label}
    label_by_name = {name.casefold(): label for name, label in label_by_name.items()} | label_by_name
    labels = {name: label_by_name.get(name) or label_by_name.get(name.casefold()) for name in classes}
    return {name: label for name, label in labels.items() if label}
