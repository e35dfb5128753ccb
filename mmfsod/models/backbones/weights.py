"""Finding and reading pretrained weights, without running any code from them."""

import hashlib
import os
import re
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import huggingface_hub
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from mmfsod.compat.legacy_checkpoint import load_torch_file
from mmfsod.errors import UserError

HUB_FILE = "model.safetensors"
TORCH_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt")
MAX_SEARCHED_REVISIONS = 10


def find_weights(source: str, revision: str | None = None) -> Path:
    """Return the file for `source`: a path, a directory under $MMFSOD_WEIGHTS, or a Hugging Face repository.

    `revision` is a commit of the repository. The default is `main`.
    """
    if file := _find_local_weights(source):
        return file
    if _is_path(source):
        raise UserError(f"The pretrained weights {source} do not exist. Check the path.")
    try:
        cached = huggingface_hub.try_to_load_from_cache(source, HUB_FILE, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(source, HUB_FILE, revision=revision))
    except Exception as error:  # The hub client's errors share no base class across its versions.
        raise UserError(
            f"Cannot download {source} from huggingface.co ({type(error).__name__}). To work offline, copy "
            f"its {HUB_FILE} into DIR/{source}/ and set MMFSOD_WEIGHTS=DIR."
        ) from error


def _find_local_weights(source: str) -> Path | None:
    paths = (Path(source), Path(os.environ.get("MMFSOD_WEIGHTS", "."), source))
    return next((file for path in paths for file in (path, path / HUB_FILE) if file.is_file()), None)


def _is_path(source: str) -> bool:
    return Path(source).is_absolute() or Path(source).suffix in (*TORCH_SUFFIXES, ".safetensors")


def get_hub_revision(path: Path) -> str | None:
    """Return the commit of a file in the hub's cache, which keeps it under snapshots/COMMIT/."""
    is_cached = path.parent.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", path.parent.name)
    return path.parent.name if is_cached else None


def list_hub_revisions(source: str | None, stored_revision: str | None) -> Iterator[str | None]:
    """Yield the revisions of `source` that may hold a model's backbone, starting with None for `main`.

    Without a `stored_revision`, the latest commits follow. The hub is asked only when they are reached.
    """
    yield None
    if source is None or _is_path(source) or _find_local_weights(source):
        return
    if stored_revision:
        yield stored_revision
        return
    try:
        commits = huggingface_hub.list_repo_commits(source)
    except Exception:  # The caller reports the failure of `main`.
        return
    yield from (commit.commit_id for commit in commits[:MAX_SEARCHED_REVISIONS])


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read the tensors of a safetensors file, or of a torch file that holds only tensors and plain data."""
    try:
        if path.suffix not in TORCH_SUFFIXES:
            return load_file(path)
        content = load_torch_file(path)
        return dict(content.get("state_dict", content.get("model", content)))
    except Exception as error:  # Damaged files raise nearly anything.
        if path.suffix in TORCH_SUFFIXES and tarfile.is_tarfile(path):
            raise UserError(
                f"{path} is in PyTorch's tar format of 2017, which cannot be read safely. For torchvision's "
                "ResNet weights, use their Hugging Face name, such as timm/resnet50.tv_in1k."
            ) from error
        raise UserError(
            f"{path} is damaged, or holds more than tensors and plain data ({type(error).__name__}). "
            "Download it again, or save its tensors alone."
        ) from error


def load_state_dict_strictly(module: nn.Module, tensors: Mapping[str, Tensor], mismatch_message: str) -> None:
    """Load `tensors` into `module`. Any mismatch raises a UserError that starts with `mismatch_message`."""
    try:
        module.load_state_dict(tensors)
    except RuntimeError as error:
        raise UserError(f"{mismatch_message} {str(error).splitlines()[1].strip()[:200]}") from error


def compute_tensor_checksum(tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 hex digest of the tensors' names, dtypes, shapes and values."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
