"""Model files: checksums, damage in files without one, and the revision of a hub backbone."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from mmfsod.errors import UserError
from mmfsod.models.backbones.weights import read_weights
from mmfsod.storage.model_file import load_model, read_model_info, save_model
from mmfsod.storage.model_integrity import validate_model_integrity
from mmfsod.workflows.fit.run import SHIPPED_HEADS

WITHOUT_CHECKSUM = Path(__file__).parents[1] / "engine" / "format_1" / "model.safetensors"
OLD_REVISION, NEW_REVISION = "a" * 40, "b" * 40


@pytest.fixture(scope="module")
def with_checksum(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    save_model(path, read_weights(WITHOUT_CHECKSUM), read_model_info(WITHOUT_CHECKSUM))
    return path


def test_save_model_repeated_gives_identical_bytes(with_checksum, tmp_path):
    for _ in range(12):
        save_model(
            tmp_path / "model.safetensors", read_weights(with_checksum), read_model_info(with_checksum)
        )
        assert (tmp_path / "model.safetensors").read_bytes() == with_checksum.read_bytes()


@given(st.data())
def test_load_model_flipped_tensor_bit_is_detected(with_checksum, data):
    content = bytearray(with_checksum.read_bytes())
    first_tensor_byte = 8 + int.from_bytes(content[:8], "little")
    content[data.draw(st.integers(first_tensor_byte, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path = with_checksum.with_name("damaged.safetensors")
    path.write_bytes(content)
    with pytest.raises(UserError, match="does not match its checksum"):
        load_model(path)


def test_load_model_changed_class_name_is_detected(with_checksum, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(with_checksum.read_bytes().replace(b"green", b"greem", 1))
    with pytest.raises(UserError, match="does not match its checksum"):
        load_model(tmp_path)


@pytest.mark.parametrize("source", [WITHOUT_CHECKSUM, SHIPPED_HEADS], ids=["format_1", "shipped"])
@pytest.mark.parametrize("fill", [b"\0", b"\xff"])
@pytest.mark.parametrize("start_fraction", [0, 0.25, 0.5])
def test_load_model_without_checksum_overwritten_half_is_detected(source, fill, start_fraction, tmp_path):
    content = bytearray(source.read_bytes())
    size = len(content) - 8 - int.from_bytes(content[:8], "little")
    start = len(content) - size + int(start_fraction * size)
    content[start : start + size // 2] = fill * (size // 2)
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        load_model(tmp_path)


def test_validate_model_integrity_shipped_heads_are_accepted():
    assert validate_model_integrity(SHIPPED_HEADS, read_weights(SHIPPED_HEADS), "", None) is None


@pytest.mark.parametrize("is_revision_stored", [True, False])
def test_load_model_after_hub_update_uses_earlier_revision(project, command, monkeypatch, is_revision_stored):
    tensors = {
        name: t.contiguous() for name, t in tiny.build_tiny_detector().backbone.vit.state_dict().items()
    }
    for factor, revision in enumerate([OLD_REVISION, NEW_REVISION], 1):
        Path("snapshots", revision).mkdir(parents=True)
        save_file(
            {name: t * factor for name, t in tensors.items()}, f"snapshots/{revision}/model.safetensors"
        )
    main_revision, requested_revisions = OLD_REVISION, []

    def download(repository, name, revision):
        requested_revisions.append(revision)
        return project / "snapshots" / (revision or main_revision) / name

    commits = [SimpleNamespace(commit_id=revision) for revision in (NEW_REVISION, OLD_REVISION)]
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_commits", lambda repository: commits)
    options = ["model.backbone.pretrained=tests/tiny-vit", "model.frozen=[backbone]"]
    command("train", "tiny_base.py", "--work-dir", "run", "--cfg-options", *options)
    hub_backbone = read_model_info(Path("run/model.safetensors")).hub_backbone
    assert hub_backbone.pop("revision") == OLD_REVISION
    if not is_revision_stored:
        tiny.rewrite_model("run", {"hub_backbone": hub_backbone})
    load_model("run")
    assert set(requested_revisions) == {None}

    main_revision = NEW_REVISION
    assert load_model("run")[0].backbone.loaded_revision == OLD_REVISION
    shutil.rmtree(Path("snapshots", OLD_REVISION))
    with pytest.raises(UserError, match="other backbone weights"):
        load_model("run")
