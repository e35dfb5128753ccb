"""The ownership rule, the directory lock and the staging of outputs."""

import errno
import fcntl
import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from mmfsod import ownership, staging
from mmfsod.errors import UserError
from mmfsod.files import atomic_path, write_json, write_text
from mmfsod.staging import lock_directory, stage_outputs

COCO = {"info": {}, "categories": [], "images": [], "annotations": []}
METRICS = {"metric": "coco", "per_class": {}, "novel": []}
PREDICTIONS = [{"file_name": "a.jpg", "category": "cat", "bbox": [0, 0, 1, 1], "score": 0.5}]


def read_tree(directory):
    return {str(p.relative_to(directory)): p.read_bytes() for p in directory.rglob("*") if p.is_file()}


def write_evaluation(directory, version):
    with stage_outputs(directory) as staging_directory:
        write_json(staging_directory / "metrics.json", METRICS | {"AP": version})
        write_json(staging_directory / "predictions.json", PREDICTIONS * version)
        write_json(staging_directory / "test_labels.json", COCO | {"images": [version]})


@pytest.mark.parametrize("indent", [None, 1, 4])
def test_is_generated_file_without_manifest_ignores_whitespace(tmp_path, indent):
    files = {"metrics.json": METRICS, "predictions.json": PREDICTIONS, "test_labels.json": COCO}
    for name, content in files.items():
        write_json(tmp_path / name, content, indent)
    assert all(ownership.is_generated_file(tmp_path / name) for name in files)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metrics.json", '{\n "metric": "accuracy"}'),
        ("predictions.json", '[\n{"file_name":"a.jpg","label":1}]'),
        ("test_labels.json", json.dumps(COCO)),
        ("shots.json", json.dumps(COCO)),
        ("config.json", '{"recipe": "soup"}'),
        ("log.jsonl", '{"step": 1, "lr": 0.1, "loss": 2}\n'),
        ("results.csv", "a,b\n"),
        ("report.html", "<!doctype html><title>Mine</title>"),
        ("figures/losses.pdf", "%PDF Matplotlib"),
        ("a.detections.jpg", "pixels"),
        ("yolo/classes.txt", "cat\n"),
    ],
)
def test_stage_outputs_user_file_with_output_name_is_kept(tmp_path, name, content):
    write_text(tmp_path / name, content)
    with pytest.raises(UserError, match="Move it"), stage_outputs(tmp_path) as staging_directory:
        write_text(staging_directory / name, "new")
    assert read_tree(tmp_path) == {name: content.encode()}
    assert not ownership.is_generated_file(tmp_path / name)


def test_stage_outputs_edited_output_is_kept(tmp_path):
    write_evaluation(tmp_path, 1)
    write_json(tmp_path / "metrics.json", METRICS | {"note": "mine"})
    before = read_tree(tmp_path)
    with pytest.raises(UserError, match=r"metrics\.json was edited or damaged"):
        write_evaluation(tmp_path, 2)
    assert read_tree(tmp_path) == before


def test_stage_outputs_success_records_checksums_and_leaves_no_temporary_file(tmp_path):
    write_evaluation(tmp_path, 1)
    write_evaluation(tmp_path, 2)
    files = read_tree(tmp_path)
    del files[ownership.MANIFEST_FILE]
    assert ownership.read_manifest(tmp_path) == {n: hashlib.sha256(d).hexdigest() for n, d in files.items()}
    assert json.loads(files["metrics.json"])["AP"] == 2


def test_stage_outputs_write_error_names_destination_and_keeps_old_outputs(tmp_path):
    write_evaluation(tmp_path, 1)
    before = read_tree(tmp_path)
    with pytest.raises(UserError) as raised, stage_outputs(tmp_path) as staging_directory:
        write_json(staging_directory / "predictions.json", [])
        with atomic_path(staging_directory / "metrics.json"):
            raise OSError(errno.ENOSPC, "No space left on device")
    assert str(raised.value) == f"Failed to write {tmp_path / 'metrics.json'}: No space left on device."
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize("move_count", range(4))
def test_lock_directory_after_interrupted_move_completes_it(tmp_path, monkeypatch, move_count):
    write_evaluation(tmp_path / "expected", 2)
    write_evaluation(tmp_path / "run", 1)
    moves = [shutil.move] * move_count
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(staging.shutil, "move", lambda *paths: moves.pop()(*paths))
        write_evaluation(tmp_path / "run", 2)
    assert (tmp_path / "run" / "metrics.json").exists() == (move_count == 3)
    write_text(tmp_path / "run" / f".staging-{'0' * 32}" / "metrics.json", "incomplete")
    with lock_directory(tmp_path / "run"):
        pass
    assert read_tree(tmp_path / "run") == read_tree(tmp_path / "expected")


def test_lock_directory_second_writer_is_rejected(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        with lock_directory(tmp_path), pytest.raises(UserError, match="Another run is writing"):
            write_evaluation(tmp_path, 1)
            pool.submit(write_evaluation, tmp_path, 2).result()
        assert json.loads((tmp_path / "metrics.json").read_text())["AP"] == 1
        pool.submit(write_evaluation, tmp_path, 2).result()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_lock_directory_without_lock_support_still_writes(tmp_path, monkeypatch, code):
    def fail_to_lock(*_):
        raise OSError(code, "unsupported")

    monkeypatch.setattr(fcntl, "flock", fail_to_lock)
    write_evaluation(tmp_path, 1)
    assert len(read_tree(tmp_path)) == 4


def test_is_label_export_only_true_for_export_in_its_output_directory(tmp_path):
    write_text(tmp_path / "voc" / "Annotations" / "a.xml", "<annotation/>")
    with stage_outputs(tmp_path, ["yolo"]) as staging_directory:
        write_json(staging_directory / "predictions.json", PREDICTIONS)
        write_text(staging_directory / "yolo" / "classes.txt", "cat\n")
    assert ownership.is_label_export(tmp_path / "yolo")
    assert not ownership.is_label_export(tmp_path / "voc")
    assert not ownership.is_label_export(shutil.copytree(tmp_path / "yolo", tmp_path / "data" / "yolo"))
