"""Resumable HTTP downloads."""

import shutil
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from tqdm import tqdm

from mmfsod.errors import UserError

TIMEOUT_SECONDS = 60
CHUNK_BYTES = 1 << 20


def download_file(url: str, path: Path) -> None:
    """Download `url` to `path`. If `path` exists, only the remaining bytes are requested."""
    try:
        _append_remaining_bytes(url, path)
    except (OSError, HTTPException) as error:
        if isinstance(error, HTTPError) and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # `path` is already complete.
        raise UserError(
            f"Could not download {url} ({error}). Run the command again to resume, "
            "or download the file another way and pass its directory as --from."
        ) from error


def _append_remaining_bytes(url: str, path: Path) -> None:
    offset = path.stat().st_size if path.exists() else 0
    request = Request(url, headers={"Range": f"bytes={offset}-"} if offset else {})
    with urlopen(request, timeout=TIMEOUT_SECONDS) as response:
        if response.status != HTTPStatus.PARTIAL_CONTENT:
            offset = 0
        total_bytes = None if response.length is None else offset + response.length
        with (
            path.open("ab" if offset else "wb") as file,
            tqdm.wrapattr(file, "write", total_bytes, desc=path.stem, initial=offset, disable=None) as writer,
        ):
            shutil.copyfileobj(response, writer, CHUNK_BYTES)
    if total_bytes is not None and path.stat().st_size < total_bytes:
        raise ConnectionError(f"the connection closed after {path.stat().st_size:,} of {total_bytes:,} bytes")
