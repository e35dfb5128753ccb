import copy
import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import torch

from mmfsod.errors import UserError
from mmfsod.models.caches.feature_cache import FeatureCache

IMAGES, SAMPLES = tiny.build_batch([], [])


def build_cached_detector(directory, overrides=None, device="cpu", mirror=False):
    """`runs` collects the backbone's calls."""
    model = tiny.build_tiny_detector({"frozen": ["backbone"], **(overrides or {})}, device).eval()
    model.cache_features(FeatureCache(directory), mirror)
    model.runs = []
    model.backbone.register_forward_hook(lambda *_: model.runs.append(1))
    return model


def build_entry(value):
    return [torch.full((1, 10, 5, 5), float(value))]


def count_stored_bytes(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_feature_cache_matches_uncached(dtype, tmp_path, device):
    model = build_cached_detector(tmp_path, device=device)
    model.compute_dtype, model.cached_features = dtype, None
    expected = tiny.detect(model, IMAGES[:1])
    model.cache_features(FeatureCache(tmp_path))
    for _ in ("miss", "hit"):
        torch.testing.assert_close(tiny.detect(model, IMAGES[:1]), expected, atol=0, rtol=0)
        assert len(model.runs) == 2


def test_feature_cache_second_run_reuses_entries(tmp_path):
    first, second = build_cached_detector(tmp_path), build_cached_detector(tmp_path, {"neck.out_channels": 4})
    second.backbone.load_state_dict(first.backbone.state_dict())
    second.cache_features(FeatureCache(tmp_path))
    torch.testing.assert_close(
        first.extract_backbone_maps(IMAGES), second.extract_backbone_maps(IMAGES), atol=0, rtol=0
    )
    assert (len(first.runs), len(second.runs)) == (2, 0)


@pytest.mark.parametrize("change", ["pixel", "shape", "weight", "mean", "heads", "precision"])
def test_feature_cache_changed_input_is_miss(change, tmp_path):
    image = IMAGES[0].clone()
    build_cached_detector(tmp_path).extract_backbone_maps([image])
    overrides = {"mean": {"mean": [0, 0, 0]}, "heads": {"backbone.overrides.num_heads": 1}}.get(change)
    model = build_cached_detector(tmp_path, overrides)
    if change == "pixel":
        image[1, 7, 9] ^= 1
    elif change == "shape":
        image = image.permute(1, 2, 0).reshape(64, 48, 3).permute(2, 0, 1)
    elif change == "weight":
        model.backbone.vit.norm.bias[0] += 1e-3
    elif change == "precision":
        model.compute_dtype = torch.bfloat16
    model.cache_features(FeatureCache(tmp_path))
    model.extract_backbone_maps([image])
    assert len(model.runs) == 1


def test_feature_cache_after_loading_weights_is_not_stale(tmp_path):
    model = build_cached_detector(tmp_path)
    (before,) = model.extract_backbone_maps(IMAGES)
    model.load_state_dict({name: tensor * 2 for name, tensor in model.state_dict().items()})
    assert not torch.allclose(model.extract_backbone_maps(IMAGES)[0], before)


def test_feature_cache_flipped_image_gets_mirrored_map(tmp_path):
    model, (images, samples) = build_cached_detector(tmp_path, mirror=True), tiny.build_batch([])
    (upright,) = model.extract_backbone_maps(images, samples)
    samples[0].set_metainfo({"flip": True})
    assert torch.equal(model.extract_backbone_maps([images[0].flip(2)], samples)[0], upright.flip(3))
    assert len(model.runs) == 1


def test_feature_cache_trainable_backbone_raises(tmp_path):
    with pytest.raises(UserError, match="frozen"):
        tiny.build_tiny_detector().cache_features(FeatureCache(tmp_path))


@pytest.mark.parametrize("damage", ["empty", "cut off", "one bit", "another entry"])
def test_feature_cache_corrupt_entry_is_recomputed(damage, tmp_path):
    model = build_cached_detector(tmp_path)
    expected = model.extract_backbone_maps(IMAGES)
    path, other = tmp_path.iterdir()
    content = path.read_bytes()
    flipped = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
    damaged = {"empty": b"", "cut off": content[:-1], "one bit": flipped, "another entry": other.read_bytes()}
    path.write_bytes(damaged[damage])
    torch.testing.assert_close(model.extract_backbone_maps(IMAGES), expected, atol=0, rtol=0)
    assert len(model.runs) == 3 and path.read_bytes() == content


def test_feature_cache_full_disk_gives_same_maps(tmp_path, monkeypatch):
    def write_half(path, content, write=Path.write_bytes):
        write(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = build_cached_detector(tmp_path / "reference").extract_backbone_maps(IMAGES)
    monkeypatch.setattr(Path, "write_bytes", write_half)
    maps = build_cached_detector(tmp_path / "full").extract_backbone_maps(IMAGES)
    torch.testing.assert_close(maps, expected, atol=0, rtol=0)
    assert list((tmp_path / "full").iterdir()) == []


def test_feature_cache_over_limit_evicts_least_recently_used(tmp_path):
    cache = FeatureCache(tmp_path, max_gb=5e-6)
    for index in range(12):
        cache.put(str(index), build_entry(index))
        os.utime(tmp_path / f"{index}.features", (index, index))
        assert cache.get("0") is not None and count_stored_bytes(tmp_path) <= 5000
    assert [index for index in range(12) if cache.get(str(index))] == [0, 9, 10, 11]
    cache.put("too large", [torch.zeros(1, 1, 50, 50)])
    assert cache.get("too large") is None and cache.get("11")


def test_feature_cache_concurrent_runs_get_correct_entry_or_none(tmp_path):
    def run(_):
        cache, hits = FeatureCache(tmp_path, max_gb=8e-6), 0
        for index in list(range(10)) * 10:
            cache.put(str(index), build_entry(index))
            if maps := cache.get(str(index // 2)):
                assert torch.equal(maps[0], build_entry(index // 2)[0])
                hits += 1
        return hits

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(run, range(3))) > 0
    assert count_stored_bytes(tmp_path) <= 8000 + 2 * 1100


@torch.no_grad()
def test_feature_cache_survives_deepcopy_and_move(tmp_path):
    model = build_cached_detector(tmp_path)
    expected = model.extract_backbone_maps(IMAGES)
    clone = copy.deepcopy(model)
    clone.move_to_device(torch.device("cpu"), "float32")
    clone.load_state_dict(model.state_dict())
    torch.testing.assert_close(clone.extract_backbone_maps(IMAGES), expected, atol=0, rtol=0)
    assert len(model.runs) == len(IMAGES)  # The clone's hook appends to the same list.
