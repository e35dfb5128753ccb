"""Recognizing YOLO rows whose extra columns would be misread. Each row starts with its class id."""

from collections.abc import Callable, Iterable
from pathlib import Path

from mmfsod.errors import UserError

Row = list[float]

KEYPOINT_TOLERANCE = 0.02  # How far outside its box a keypoint may lie, as a fraction of the image.
MIN_KEYPOINT_COUNT = 3  # Fewer keypoints in a whole data set cannot be told from a narrow polygon.
ANGLE_STEP_DEGREES = 15


def is_pose_row(row: Row) -> bool:
    """Return whether `row` is a box followed by (x, y, visibility) keypoints."""
    flags = row[7::3]
    if len(row) % 3 != 2 or not flags or not set(flags) <= {0, 1, 2}:
        return False
    # A polygon along the image's border has zeros and ones too, so the geometry must fit as well.
    visible = [(x, y) for x, y, flag in zip(row[5::3], row[6::3], flags, strict=True) if flag]
    return 2 in flags or _box_contains(row, visible)


def validate_extra_columns(paths: Iterable[Path], read_rows: Callable[[Path], Iterable[Row]]) -> None:
    """Raise `UserError` if a data set's rows hold an angle, or keypoints without visibility flags.

    One row cannot show either, so this checks all of them. It stops at the first row of another length.

    Args:
        paths: The label files of a data set that declares no `kpt_shape`.
        read_rows: Returns the rows of one file.
    """
    rows: list[tuple[Path, Row]] = []
    for path in paths:
        for row in read_rows(path):
            if len(row) <= 5 or (rows and len(row) != len(rows[0][1])):
                return
            rows.append((path, row))
    if not rows:
        return
    path, first_row = rows[0]
    if len(first_row) == 6 and _has_angles(rows):
        raise UserError(
            f"The sixth column of {path} and the other label files looks like a rotation angle, not a track "
            "id. Give each box's four corners instead, or remove the column."
        )
    if len(first_row) % 2 and _has_unflagged_keypoints([row for _, row in rows]):
        raise UserError(
            f"The rows of {path} and the other label files look like boxes with keypoints, not polygons. "
            f"Add `kpt_shape: [{(len(first_row) - 5) // 2}, 2]` to a data.yaml with the class `names`."
        )


def _has_angles(rows: list[tuple[Path, Row]]) -> bool:
    """A track id occurs once per image and class, and track ids are not all multiples of one angle."""
    values = {row[5] for _, row in rows}
    is_repeated = len({(path, row[0], row[5]) for path, row in rows}) < len({(p, *row) for p, row in rows})
    return max(values) > 1 and (is_repeated or not any(value % ANGLE_STEP_DEGREES for value in values))


def _has_unflagged_keypoints(rows: list[Row]) -> bool:
    """Keypoints lie in their box. So may a polygon's vertices, but then its second vertex does too."""
    if all(map(is_pose_row, rows)):
        return False
    # (0, 0) marks a missing keypoint.
    keypoints = [[point for point in zip(row[5::2], row[6::2], strict=True) if any(point)] for row in rows]
    outside_count = sum(not _box_contains(row, [(row[3], row[4])]) for row in rows)
    return (
        sum(map(len, keypoints)) >= MIN_KEYPOINT_COUNT
        and all(map(_box_contains, rows, keypoints, strict=True))
        and outside_count > len(rows) / 2
        and not all(map(_is_parallelogram, rows))
    )


def _is_parallelogram(row: Row) -> bool:
    """Return whether `row` holds the four corners of an oriented box."""
    return len(row) == 9 and all(abs(row[i] + row[i + 4] - row[i + 2] - row[i + 6]) < 1e-3 for i in (1, 2))


def _box_contains(row: Row, points: list[tuple[float, float]]) -> bool:
    """Return whether the row's first four values are a box that is in the image and contains `points`."""
    for axis in (0, 1):
        center, half_size = row[1 + axis], row[3 + axis] / 2
        if not 0 < half_size <= min(center, 1 - center) + KEYPOINT_TOLERANCE:
            return False
        if any(abs(point[axis] - center) > half_size + KEYPOINT_TOLERANCE for point in points):
            return False
    return True
