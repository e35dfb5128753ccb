"""Input past a limit is rejected by a process with too little memory to load it."""

import json
import os
import struct
import subprocess
import sys
import zlib

import pytest

resource = pytest.importorskip("resource")

MEMORY_LIMIT_BYTES = 700 << 20
ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
ALIASES = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(20))
# The file, how it starts, the size to which it is padded, and what the message must say.
CASES = [
    ("labels.json", '{"images": [', 3 << 30, "over the limit of 2,048 MiB"),
    ("labels.json", '{"images": ' + "[" * 10**6, None, "nested too deeply"),
    ("a.xml", "<annotation>", 1 << 30, "over the limit of 8 MiB"),
    ("a.xml", f'<!DOCTYPE a [<!ENTITY e0 "x">{ENTITIES}]><annotation>&e10;</annotation>', None, "entities"),
    ("data.yaml", f"names: [a]\na0: &a0 x\n{ALIASES}", None, "100 aliases"),
    ("data.yaml", "names: " + "[" * 10**5, None, "20 levels"),
]


def inspect_with_memory_limit(path):
    return subprocess.run(
        [sys.executable, "-m", "mmfsod", "inspect", path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES)),
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(("name", "start", "size", "cause"), CASES, ids=[case[3] for case in CASES])
def test_inspect_with_labels_over_limit_names_limit(name, start, size, cause, tmp_path):
    (tmp_path / name).write_text(start)
    if size:
        os.truncate(tmp_path / name, size)  # Sparse, so it takes no space.
    result = inspect_with_memory_limit(tmp_path / name)
    assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr


def test_inspect_with_image_over_pixel_limit_names_limit(tmp_path):
    def make_chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", 50_000, 50_000, 8, 2, 0, 0, 0)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + make_chunk(header) + make_chunk(b"IDAT"))
    labels = dict(images=[dict(id=1, file_name="a.png")], categories=[], annotations=[])
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    assert "over 150,000,000 pixels" in inspect_with_memory_limit(tmp_path).stdout
