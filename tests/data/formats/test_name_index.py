"""Lookups among many files of one stem."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from label_files import BOXES, SIZE, get_boxes, make_voc, write_files

from mmfsod.data.formats import load_dataset
from mmfsod.data.formats.name_index import MAX_SCANNED_FILES, NameIndex


def build_index(directories):
    return NameIndex(Path("/"), {Path("/", *names, "0.png"): "0" for names in directories})


@pytest.mark.parametrize("context", [("root", "clip7", "left"), ("left", "clip7"), ("clip7", "gt")])
def test_find_with_many_equal_stems_returns_few_candidates(context):
    index = build_index((f"clip{n}", side) for n in range(500) for side in ("left", "right"))
    candidates = index.find("0", context)
    assert Path("/clip7/left/0.png") in candidates
    assert len(candidates) <= 2


directories = st.lists(st.sampled_from("abcdefgh"), max_size=3, unique=True).map(tuple)


@given(st.sets(directories, min_size=MAX_SCANNED_FILES + 1, max_size=30), directories)
def test_find_with_any_directories_includes_best_match(keys, context):
    index = build_index(keys)
    shared_counts = [
        len(set(context).intersection(index.directory_keys[path])) for path in index.find("0", context)
    ]
    assert max(shared_counts) == max(len(set(context).intersection(key)) for key in keys)
    assert index.has_key_within(frozenset(context)) == any(set(context).issuperset(key) for key in keys)


def test_load_dataset_with_many_equal_stems_pairs_each_label_with_its_image(tmp_path):
    count, files = MAX_SCANNED_FILES + 4, {}
    for n in range(count):
        label = make_voc([(f"clip{n}", *BOXES[0][1:])])
        files |= {f"images/clip{n}/left/0.png": SIZE, f"labels/clip{n}/left/0.xml": label}
    records = load_dataset(write_files(tmp_path, files)).training_part().records
    assert {record.path.parts[-3]: get_boxes(record)[0][0] for record in records} == {
        f"clip{n}": f"clip{n}" for n in range(count)
    }
