import pytest
from own_data import QUICK, TINY_VIT, write_scenes

from mmfsod import FewShotDetector


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    write_scenes(directory, [["red", "green"], ["green"], ["red"], []])
    return directory


@pytest.fixture(scope="session")
def tiny_base(scenes, tmp_path_factory):
    """A substitute for the shipped heads."""
    overrides = QUICK | TINY_VIT | {"offsets.min_iou": 0.1}
    out = tmp_path_factory.mktemp("base")
    return FewShotDetector.fit(scenes, out, recipe="proto_dinov2-s_custom_base", overrides=overrides)


@pytest.fixture(scope="session")
def detector(scenes, tiny_base, tmp_path_factory):
    out = tmp_path_factory.mktemp("fitted")
    FewShotDetector.fit(scenes, out, base=tiny_base.path, overrides=QUICK)
    return FewShotDetector.load(out, precision="float32")
