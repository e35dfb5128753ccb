import hashlib
import io
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mmfsod.cli import main
from mmfsod.data import prepare
from mmfsod.data.prepare import archives, fetch_dataset, import_dataset, list_missing_archives
from mmfsod.errors import UserError

TRAINVAL = "VOCdevkit/VOC2007/ImageSets/Main/trainval.txt"
IMAGE = "VOCdevkit/VOC2007/JPEGImages/1.jpg"


def make_tar(files, mode="w"):
    """Return a tar archive of `files`. A `str` value creates a symbolic link to that path."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def make_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        requested = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.offsets.append(requested)
        start = requested if self.server.supports_ranges else 0
        content = self.server.files.get(self.path[1:])
        if content is None or start >= len(content):
            self.send_error(404 if content is None else 416)
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start : self.server.end_offset])

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.offsets, server.end_offset, server.supports_ranges = {}, [], None, True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def no_downloads(monkeypatch):
    monkeypatch.setattr(prepare, "download_file", lambda url, path: pytest.fail(f"requested {url}"))


def serve_archives(server, source, *contents):
    """Return `source` with its first archives replaced by `contents` on the loopback server."""
    served = []
    for archive, content in zip(source.archives, contents, strict=False):
        server.files[archive.file_name] = content
        url = f"http://127.0.0.1:{server.server_port}/{archive.file_name}"
        served.append(archive._replace(url=url, md5=archive.md5 and hashlib.md5(content).hexdigest()))
    return source._replace(archives=tuple(served))


def serve_voc(server, files=None, mode="w"):
    return serve_archives(
        server, archives.get_voc_source(False), make_tar(files or {TRAINVAL: b"1", IMAGE: b"jpeg"}, mode)
    )


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("local")


def test_prepare_voc_repeated_downloads_once(server, tmp_path, monkeypatch, capsys):
    names = [TRAINVAL, TRAINVAL.replace("trainval", "test"), TRAINVAL.replace("2007", "2012")]
    lists = make_tar({"repo/data/vocsplit/box.txt": b"1", "repo/train.py": b""}, "w:gz")
    source = serve_archives(
        server, archives.get_voc_source(True), *(make_tar({name: b"1"}) for name in names), lists
    )
    monkeypatch.setattr(archives, "get_voc_source", lambda with_2012: source)
    for _ in range(2):
        assert main(["prepare", "voc", "--data-root", str(tmp_path)]) == 0
    assert list_files(tmp_path) == {*names, "vocsplit/box.txt"}
    assert len(server.offsets) == 4
    assert "missing" not in capsys.readouterr().out


def test_fetch_dataset_coco_extracts_all_archives(server, tmp_path):
    labels = [
        path.removeprefix("few_shot_ann/") for path in archives.get_coco_source().archives[0].layouts[-1]
    ]
    zips = [make_zip({f"{directory}/1.jpg": b"jpeg"}) for directory in ("train2014", "val2014")]
    source = serve_archives(
        server, archives.get_coco_source(), make_tar(dict.fromkeys(labels, b"{}"), "w:gz"), *zips
    )
    create_files(tmp_path, "coco/val2017/1.jpg")  # Only 5,000 of val2014's 40,504 images
    fetch_dataset(source, tmp_path)
    assert not list_missing_archives(source, tmp_path)
    assert (tmp_path / "coco/val2014/1.jpg").read_bytes() == b"jpeg"


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_fetch_dataset_interrupted_download_resumes(server, tmp_path, supports_ranges):
    source = serve_voc(server)
    server.end_offset, server.supports_ranges = 700, supports_ranges
    with pytest.raises(UserError, match="again to resume"):
        fetch_dataset(source, tmp_path)
    server.end_offset = None
    fetch_dataset(source, tmp_path)
    assert server.offsets == [0, 700]
    assert list_files(tmp_path) == {TRAINVAL, IMAGE}


def test_fetch_dataset_interrupted_extraction_completes_without_overwriting(server, tmp_path):
    source = serve_voc(server)
    name = source.archives[0].file_name
    (tmp_path / f"{name}.part").write_bytes(server.files[name])
    create_files(tmp_path, TRAINVAL)
    fetch_dataset(source, tmp_path)
    assert list_files(tmp_path) == {TRAINVAL, IMAGE}
    assert (tmp_path / TRAINVAL).read_text() == "local"


def test_fetch_dataset_wrong_checksum_restarts_download(server, tmp_path):
    source = serve_voc(server)
    (tmp_path / f"{source.archives[0].file_name}.part").write_bytes(b"junk")
    with pytest.raises(UserError, match="checksum"):
        fetch_dataset(source, tmp_path)
    fetch_dataset(source, tmp_path)
    assert list_files(tmp_path) == {TRAINVAL, IMAGE}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("VOC2007/../../../outside", b"x", "points outside"),
        ("VOC2007\\..\\..\\..\\outside", b"x", "points outside"),
        ("{tmp}/VOC2007/outside", b"x", "points outside"),
        ("a/b/VOC2007/../../outside", b"x", "points outside"),
        ("../outside", b"x", "points outside"),
        ("VOC2007/C:outside", b"x", "points outside"),
        ("VOC2007/link", "../..", "is a link"),
        ("VOC2007/zeros", bytes(1 << 20), "times its size"),
    ],
    ids=["parent", "backslash", "absolute", "nested", "unselected", "drive", "link", "bomb"],
)
def test_fetch_dataset_unsafe_tar_writes_nothing(server, tmp_path, name, content, message):
    source = serve_voc(server, {TRAINVAL: b"1", name.format(tmp=tmp_path): content}, "w:gz")
    with pytest.raises(UserError, match=message):
        fetch_dataset(source, tmp_path / "root")
    assert list_files(tmp_path) == {f"root/{source.archives[0].file_name}.part"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>", "damaged"),
        (make_zip({"train2014/../../../x": b""}), "outside"),
        (make_zip({"x": b""}), "has no"),
    ],
    ids=["page", "parent", "other"],
)
def test_fetch_dataset_invalid_zip_is_rejected(server, tmp_path, content, message):
    coco = archives.get_coco_source()
    with pytest.raises(UserError, match=message):
        fetch_dataset(
            serve_archives(server, coco._replace(archives=coco.archives[1:]), content), tmp_path / "root"
        )
    assert list_files(tmp_path) == {"root/train2014.zip.part"}


def test_fetch_dataset_linked_subdirectory_receives_files(server, tmp_path):
    link = (tmp_path / "root" / IMAGE).parent
    link.parent.mkdir(parents=True)
    (tmp_path / "disk").mkdir()
    link.symlink_to(tmp_path / "disk")
    fetch_dataset(serve_voc(server), tmp_path / "root")
    assert (tmp_path / "disk/1.jpg").read_bytes() == b"jpeg"


@pytest.mark.parametrize("start", ["", "VOCdevkit", "VOCdevkit/VOC2007"])
def test_prepare_from_local_copy_creates_links(tmp_path, start, capsys, no_downloads):
    create_files(tmp_path / "local", TRAINVAL)
    for _ in range(2):
        options = ["--data-root", str(tmp_path / "root"), "--from", str(tmp_path / "local" / start)]
        assert main(["prepare", "voc", *options]) == 0
    assert (tmp_path / "root" / TRAINVAL).samefile(tmp_path / "local" / TRAINVAL)
    output = capsys.readouterr().out
    assert "ready   VOC 2007 trainval" in output and "missing VOC 2012" in output


def test_import_dataset_existing_target_or_empty_source_is_rejected(tmp_path, no_downloads):
    create_files(tmp_path, f"local/{TRAINVAL}", f"root/{TRAINVAL}")
    with pytest.raises(UserError, match="exists already"):
        import_dataset(archives.get_voc_source(True), tmp_path / "root", tmp_path / "local")
    with pytest.raises(UserError, match="Check --from"):
        import_dataset(archives.get_coco_source(), tmp_path / "root", tmp_path / "local")


def test_import_dataset_local_archives_are_extracted_and_preserved(tmp_path, no_downloads):
    (tmp_path / "val2014.zip").write_bytes(make_zip({"val2014/1.jpg": b"jpeg"}))
    import_dataset(archives.get_coco_source(), tmp_path / "root", tmp_path)
    assert list_files(tmp_path) == {"val2014.zip", "root/coco/val2014/1.jpg"}
