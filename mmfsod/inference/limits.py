"""The numbers of proposals and detections for a user's images. Benchmarks keep those of their config."""

from typing import NamedTuple

from mmfsod.storage.model_file import ModelInfo
from mmfsod.storage.provenance import STATISTICS_KEY, get_first_provenance

# The `test_cfg.rcnn.max_per_img` of every recipe, from COCO's protocol. Any other value is the user's choice.
PROTOCOL_MAX_DETECTIONS = 100
# With fewer proposals for each object, the duplicates on strong objects displace the weak ones.
PROPOSALS_PER_OBJECT = 6
MIN_CROWD_SIZE = 40
# Several for each feature location of the largest default input, so the resolution limits the count first.
MAX_PROPOSALS = 12_000


class Limits(NamedTuple):
    """The arguments of `FewShotRCNN.predict` for one view."""

    proposal_count: int
    max_detections: int


def get_limits(info: ModelInfo, object_count: int = 0) -> Limits:
    """Return limits that suffice for `object_count` objects and for the most crowded training image."""
    if not (provenance := get_first_provenance(info)).get("tile_size"):
        object_count = max(object_count, provenance.get(STATISTICS_KEY, {}).get("max_image_boxes", 0))
    proposal_count = info.model["test_cfg"]["rpn"]["max_per_img"]
    if proposal_count < 1:  # The config sets no limit.
        proposal_count = MAX_PROPOSALS
    required_count = PROPOSALS_PER_OBJECT * object_count if object_count > MIN_CROWD_SIZE else 0
    while proposal_count < min(required_count, MAX_PROPOSALS):
        proposal_count = min(2 * proposal_count, MAX_PROPOSALS)
    # Twice the proposals leaves room for each one's second class, and bounds the quadratic postprocessing.
    return Limits(
        proposal_count, get_user_max_detections(info) or max(2 * proposal_count, PROTOCOL_MAX_DETECTIONS)
    )


def get_user_max_detections(info: ModelInfo) -> int | None:
    """Return the limit on an image's detections that the model was explicitly fitted with, if any."""
    limit = info.model["test_cfg"]["rcnn"].get("max_per_img", -1)
    return limit if limit > 0 and limit != PROTOCOL_MAX_DETECTIONS else None
