import shutil

import cv2
import numpy as np
import pytest
from own_data import QUICK

from mmfsod import FewShotDetector


def copy_scenes(source, directory):
    labels = shutil.copytree(source, directory) / "labels.json"
    labels.write_text(labels.read_text().replace(str(source), str(directory)))
    return directory


@pytest.fixture(scope="module")
def deep_scenes(scenes, tmp_path_factory):
    directory = copy_scenes(scenes, tmp_path_factory.mktemp("deep") / "scenes")
    for path in directory.glob("*.png"):
        cv2.imwrite(path, np.rint(cv2.imread(path) * (4095 / 255)).astype(np.uint16))
    return directory


@pytest.fixture(scope="module")
def deep_detector(deep_scenes, tiny_base, tmp_path_factory):
    out = tmp_path_factory.mktemp("deep_model")
    FewShotDetector.fit(deep_scenes, out, base=tiny_base.path, overrides=QUICK)
    return FewShotDetector.load(out, precision="float32")


def test_fit_12_bit_images_gives_the_8_bit_model(deep_detector, detector, deep_scenes, scenes):
    assert (deep_detector.info.value_ranges, detector.info.value_ranges) == ({"integer": [0, 4095]}, {})
    np.testing.assert_equal(
        deep_detector.predict(deep_scenes / "0.png", 0), detector.predict(scenes / "0.png", 0)
    )


def test_predict_and_evaluate_dark_images_use_the_stored_range(deep_detector, deep_scenes, tmp_path):
    """Without the stored range, values below 256 would be read as 8-bit."""
    outputs = []
    for bit_depth in (8, 16):
        directory = copy_scenes(deep_scenes, tmp_path / f"dark{bit_depth}")
        for path in directory.glob("*.png"):
            samples = cv2.imread(path, cv2.IMREAD_UNCHANGED) // 20
            cv2.imwrite(
                path, samples if bit_depth == 16 else np.rint(samples * (255 / 4095)).astype(np.uint8)
            )
        predicted, evaluated = tmp_path / f"predict{bit_depth}", tmp_path / f"eval{bit_depth}"
        deep_detector.annotate(directory, predicted, 0)
        deep_detector.evaluate(directory, evaluated)
        files = [(out / "predictions.json").read_text() for out in (predicted, evaluated)]
        outputs.append([deep_detector.predict(directory / "0.png", 0).scores.tolist(), *files])
    assert outputs[0][0]
    assert outputs[0] == outputs[1]
