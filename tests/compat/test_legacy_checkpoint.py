import io
import pickle
import shutil
import tarfile
from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmfsod.compat.legacy_checkpoint import STORAGE_DTYPES, load_torch_file
from mmfsod.errors import UserError
from mmfsod.models.backbones.weights import read_weights


def save_legacy(path, content):
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


@given(dtype=st.sampled_from(list(STORAGE_DTYPES.values())), shape=st.lists(st.integers(0, 4), max_size=3))
def test_load_torch_file_legacy_tensor_round_trips(tmp_path_factory, dtype, shape):
    tensor = (torch.rand(shape) * 100).to(dtype)
    loaded = load_torch_file(save_legacy(tmp_path_factory.getbasetemp() / "legacy.pth", [tensor]))
    torch.testing.assert_close(loaded, [tensor], rtol=0, atol=0)


def test_load_torch_file_legacy_views_parameters_and_metadata_round_trip(tmp_path):
    matrix, layer = torch.rand(4, 5), torch.nn.BatchNorm2d(3)
    tensors = OrderedDict(layer.state_dict(), view=matrix[1:, 2:].T, matrix=matrix, parameter=layer.weight)
    meta = {"epoch": 3, "CLASSES": ("猫", "dog"), "bytes": b"\xff"}
    loaded = load_torch_file(save_legacy(tmp_path / "old.pth", {"state_dict": tensors, "meta": meta}))
    torch.testing.assert_close(loaded["state_dict"], tensors)
    assert loaded["meta"] == meta


def test_load_torch_file_legacy_code_does_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    with pytest.raises(pickle.UnpicklingError, match=r"shutil\.copy"):
        load_torch_file(save_legacy(tmp_path / "code.pth", Payload()))
    assert not (tmp_path / "ran").exists()


def test_read_weights_truncated_legacy_file_is_rejected(tmp_path):
    path = save_legacy(tmp_path / "old.pth", {"weight": torch.ones(100)})
    assert read_weights(path)["weight"].sum() == 100
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(UserError, match="damaged"):
        read_weights(path)


def test_read_weights_tar_format_names_cause(tmp_path):
    with tarfile.open(tmp_path / "resnet.pth", "w") as archive:
        archive.addfile(tarfile.TarInfo("storages"), io.BytesIO())
    with pytest.raises(UserError, match="tar format"):
        read_weights(tmp_path / "resnet.pth")
