import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmfsod.data.records import Box, LabelSet, Record
from mmfsod.data.shots import sample_shots, split_into_single_boxes
from mmfsod.errors import UserError

MOSTLY_FALSE = st.sampled_from([False] * 5 + [True])
BOXES = st.builds(
    Box,
    st.sampled_from("abc"),
    st.integers(0, 3),
    st.just(0),
    st.just(9),
    st.just(9),
    MOSTLY_FALSE,
    MOSTLY_FALSE,
)
IMAGES = st.lists(st.lists(BOXES, max_size=8), min_size=4, max_size=15)


def make_label_set(images, classes="abc"):
    return LabelSet(tuple(classes), [Record(f"{i}.jpg", None, 9, 9, tuple(b)) for i, b in enumerate(images)])


def make_boxes(labels):
    return [Box(label, x, 0, 9, 9) for x, label in enumerate(labels)]


@given(IMAGES, st.integers(1, 4), st.integers(0, 99))
def test_sample_shots_any_order_gives_k_boxes_or_names_deficient_class(images, k, seed):
    labels = make_label_set(images)
    eligible = {(r.name, b) for r in labels.records for b in r.boxes if not b.difficult and not b.crowd}
    deficient = [c for c in "abc" if sum(b.label == c for _, b in eligible) < k]
    if deficient:
        with pytest.raises(UserError, match=".*".join(f"'{c}' has" for c in deficient)):
            sample_shots(labels, k, seed)
        return
    shots = sample_shots(labels, k, seed)
    selected = [(r.name, b) for r in shots.records for b in r.boxes]
    assert Counter(b.label for _, b in selected) == dict.fromkeys("abc", k)
    assert len(set(selected)) == len(selected) and set(selected) <= eligible
    assert len({r.name for r in shots.records}) == len(shots.records)

    reordered = [r._replace(boxes=r.boxes[::-1]) for r in labels.records]
    random.Random(seed).shuffle(reordered)
    assert sample_shots(LabelSet(("c", "a", "b"), reordered), k, seed).records == shots.records


@pytest.mark.parametrize("seed", range(5))
def test_sample_shots_prefers_complete_images(seed):
    labels = make_label_set(
        [
            make_boxes("aaaaab"),
            make_boxes("aa"),
            make_boxes("aa"),
            make_boxes("aaaa"),
            make_boxes("bbbb"),
            make_boxes("c" * 9),
        ]
    )
    box_counts = {r.name: len(r.boxes) for r in sample_shots(labels, 4, seed).records}
    assert box_counts == {"1.jpg": 2, "2.jpg": 2, "4.jpg": 4, "5.jpg": 4}


def test_sample_shots_fixed_seed_gives_recorded_images():
    labels = make_label_set([make_boxes("a")] * 50, "a")
    assert [r.name for r in sample_shots(labels, 3, 0).records] == ["2.jpg", "37.jpg", "6.jpg"]
    assert sample_shots(labels, 3, 1) != sample_shots(labels, 3, 0)


def test_sample_shots_zero_shots_is_rejected():
    with pytest.raises(UserError, match="--shots"):
        sample_shots(make_label_set([make_boxes("abc")]), 0, 0)


def test_split_into_single_boxes_repeats_image_per_box():
    records = split_into_single_boxes(make_label_set([make_boxes("ab"), []])).records
    assert [(r.name, r.boxes) for r in records] == [("0.jpg", (box,)) for box in make_boxes("ab")]
