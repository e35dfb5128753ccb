"""Files written by release 0.1. Never regenerate them: every later release must read them unchanged."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch

from mmfsod.data.formats.coco import read_coco_json
from mmfsod.ownership import MANIFEST_FILE
from mmfsod.storage.checkpoint import load_checkpoint
from mmfsod.storage.model_file import load_model

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "engine" / "format_1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


@torch.no_grad()
def get_top_detections(model):
    """Return the top three detections on a synthetic image as a flat list of boxes, scores and labels."""
    image = torch.full((3, 40, 48), 115, dtype=torch.uint8)
    image[0, 4:20, 3:19], image[1, 14:33, 25:44] = 220, 220
    ((boxes, scores, labels),) = tiny.detect(model, [image])
    return torch.column_stack([boxes, scores, labels])[:3].flatten().tolist()


def test_load_model_format_1_gives_recorded_detections():
    model, info = load_model(FIXTURE_DIRECTORY)
    assert info.classes == ["red", "green"]
    assert get_top_detections(model) == pytest.approx(EXPECTED["model"], abs=1e-3)


def test_load_checkpoint_format_1_gives_recorded_detections_and_resumes(project, command, monkeypatch):
    model, _ = load_model(FIXTURE_DIRECTORY)
    model.load_state_dict(load_checkpoint(FIXTURE_DIRECTORY / "checkpoint.pt")["model"])
    assert get_top_detections(model) == pytest.approx(EXPECTED["checkpoint"], abs=1e-3)
    arguments = ("train", "tiny_base.py", "--work-dir", "run", "--resume")
    tiny.run_until_interrupted(command, monkeypatch, arguments, 1)
    shutil.copy(FIXTURE_DIRECTORY / "checkpoint.pt", "run")
    Path("run", MANIFEST_FILE).unlink()
    assert "resumed at step 4" in command(*arguments).err


def test_read_shots_format_1_gives_recorded_boxes():
    records = read_coco_json(FIXTURE_DIRECTORY / "shots.json").records
    assert [[r.name, box.label, *box.xyxy] for r in records for box in r.boxes] == EXPECTED["shots"]
