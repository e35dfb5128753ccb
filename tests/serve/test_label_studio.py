"""label_studio_exchange.json was recorded by tools/check_label_studio.py, on this directory's fixtures."""

import copy
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from own_data import QUICK
from PIL import Image

from mmfsod import FewShotDetector
from mmfsod.data.formats import load_dataset
from mmfsod.data.records import boxes_to_xyxy
from mmfsod.serve import label_studio, label_studio_client
from mmfsod.serve.label_config import build_label_config, find_rectangle_control
from mmfsod.serve.label_studio_client import LabelStudioClient

EXCHANGE = json.loads(Path(__file__).with_name("label_studio_exchange.json").read_text(encoding="utf-8"))
PERSONAL_TOKEN, LEGACY_TOKEN = "header.payload.signature", "0123abcd"


class MockLabelStudio(BaseHTTPRequestHandler):
    """Serves `server.files` (bytes, or a redirect's target) and authenticates as Label Studio does."""

    def do_GET(self):
        self.server.paths.append(self.path)
        content = self.server.files.get(self.path)
        if self.headers["Authorization"] not in (
            f"Token {LEGACY_TOKEN}",
            f"Bearer {self.server.access_token}",
        ):
            self.send_content(401)
        elif isinstance(content, str):
            self.send_content(302, Location=content)
        else:
            self.send_content(200 if content else 404, content or b"")

    def do_POST(self):
        self.server.paths.append(self.path)
        is_valid = json.loads(self.rfile.read(int(self.headers["Content-Length"]))) == {
            "refresh": PERSONAL_TOKEN
        }
        self.send_content(200 if is_valid else 401, json.dumps({"access": self.server.access_token}).encode())

    def send_content(self, status, content=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)


@contextmanager
def run_mock(files):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockLabelStudio) as server:
        server.files, server.paths, server.access_token = files, [], "first"
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def mock(image_path):
    with run_mock({"/data/a.png": image_path.read_bytes()}) as server:
        yield server


@pytest.fixture
def start_backend(start_server, mock):
    """Return a function that requests predictions for image URLs, and returns the results."""

    def start(api_key=LEGACY_TOKEN, url=mock.url):
        client = start_server(label_studio=LabelStudioClient(url, api_key))
        default_config = client.get("/label-config").text

        def predict(*locations, label_config=default_config):
            tasks = [{"id": index, "data": {"image": location}} for index, location in enumerate(locations)]
            response = client.post("/predict", json={"tasks": tasks, "label_config": label_config})
            return response.raise_for_status().json()["results"]

        return predict

    return start


def test_backend_recorded_exchange_gives_predictions_that_fit_reads(
    start_server, mock, detector, image_path, tmp_path
):
    exif, images = Image.Exif(), tmp_path / "images"
    exif[0x0112] = 6
    images.mkdir()
    Image.open(image_path).rotate(90, expand=True).save(images / "0.png", exif=exif)
    client = start_server(label_studio=LabelStudioClient(mock.url, PERSONAL_TOKEN))
    responses = {}
    for request in EXCHANGE["requests"]:
        for task in request["body"].get("tasks", ()):
            mock.files[task["data"]["image"]] = (images / "0.png").read_bytes()
        response = client.request(request["method"], request["path"], json=request["body"] or None)
        assert response.status_code == request["status"] == 200
        responses[request["path"]] = response.json()
    [uploaded], [from_local_storage] = responses["/predict"]["results"]
    assert uploaded == from_local_storage
    assert uploaded["model_version"] == responses["/setup"]["model_version"]

    # The editor copies each region into the annotation, and adds its origin.
    export = copy.deepcopy(EXCHANGE["export"])
    annotation = export[0]["annotations"][0]
    recorded, region = annotation["result"][0], uploaded["result"][0]
    assert (
        region.keys() | {"origin"} == recorded.keys() and region["value"].keys() == recorded["value"].keys()
    )
    assert all(region[key] == recorded[key] for key in recorded.keys() - {"origin", "score", "value"})
    annotation["result"] = uploaded["result"]
    (tmp_path / "export.json").write_text(json.dumps(export))
    [record] = load_dataset(tmp_path / "export.json", images).training_part().records
    expected = detector.predict(image_path)
    assert [box.label for box in record.boxes] == expected.names
    np.testing.assert_allclose(boxes_to_xyxy(record.boxes), expected.boxes, atol=1e-6)
    refitted = FewShotDetector.fit(
        tmp_path / "export.json", tmp_path / "fit", images=images, base=detector.path, overrides=QUICK
    )
    assert set(refitted.classes) == set(expected.names)


def test_backend_personal_token_is_refreshed_only_after_expiry(start_backend, mock):
    predict = start_backend(PERSONAL_TOKEN)
    assert all(predict("/data/a.png", "/data/a.png"))
    mock.access_token = "second"
    assert all(predict("/data/a.png"))
    assert mock.paths.count("/api/token/refresh/") == 2


@pytest.mark.parametrize("api_key", ["wrong", "wrong.personal.token"])
def test_backend_rejected_token_is_logged_without_its_value(start_backend, api_key, caplog):
    assert start_backend(api_key)("/data/a.png") == [[]]
    assert "rejects LABEL_STUDIO_API_KEY" in caplog.text and api_key not in caplog.text


def test_backend_other_address_gets_no_request(start_backend, mock, image_path, monkeypatch, caplog):
    with run_mock(mock.files) as other:
        monkeypatch.setenv("HTTP_PROXY", other.url)
        monkeypatch.setenv("NO_PROXY", "")
        other_url, predict = f"{other.url}/data/a.png", start_backend()
        mock.files |= {"/outside": other_url, "/inside": "/data/a.png", "/chain": "/outside"}
        rejected = [
            other_url,
            other_url.removeprefix("http:"),
            "/data/" + other_url,
            other_url.replace("//", mock.url.removeprefix("http:") + "@"),
            mock.url.replace("http:", "https:") + "/data/a.png",
            image_path.as_uri(),
            "/outside",
            "/chain",
        ]
        assert predict(*rejected) == [[]] * len(rejected)
        assert caplog.text.count("is not served by") >= len(rejected) - 1
        assert all(predict("/inside", f"{mock.url}/data/a.png"))
        assert other.paths == []


def test_backend_under_path_prefix_resolves_both_url_forms(start_backend, mock):
    mock.files = {"/studio/data/a.png": mock.files["/data/a.png"]}
    assert all(start_backend(url=f"{mock.url}/studio")("/data/a.png", "/studio/data/a.png"))


def test_backend_failed_task_has_no_prediction_and_others_do(start_backend, mock, monkeypatch, caplog):
    monkeypatch.setattr(label_studio_client, "MAX_IMAGE_BYTES", 2**20)
    mock.files |= {"/text": b"<html>", "/large": bytes(2**20 + 1), "/loop": "/loop"}
    *failed, succeeded = start_backend()("/missing", "/text", "/large", "/loop", None, "/a\0", "/data/a.png")
    assert failed == [[]] * 6 and len(succeeded[0]["result"]) == 6
    for cause in ("404", "cannot be read", "exceeds 1 MiB", "TooManyRedirects", "no URL", "InvalidURL"):
        assert cause in caplog.text


def test_backend_large_batch_gets_one_result_without_downloads(start_backend, mock):
    assert start_backend()(*["/data/a.png"] * (label_studio.MAX_TASKS_PER_REQUEST + 1)) == [[]]
    assert mock.paths == []


def test_backend_class_without_label_is_left_out_with_one_warning(
    start_backend, detector, image_path, caplog
):
    predict, name = start_backend(), detector.predict(image_path).names[0]
    for _ in range(2):
        [[prediction]] = predict("/data/a.png", label_config=build_label_config([name]))
    labels = [region["value"]["rectanglelabels"] for region in prediction["result"]]
    assert labels == [[name]] * detector.predict(image_path).counts[name]
    assert caplog.text.count("no label for these classes") == 1


def test_backend_unusable_setup_or_training_request_names_cause(start_server, mock, detector):
    client = start_server(label_studio=LabelStudioClient(mock.url, LEGACY_TOKEN))
    for response, status, pattern in [
        (
            start_server().post("/setup", json={"schema": build_label_config(detector.classes)}),
            422,
            "--label-studio",
        ),
        (client.post("/setup", json={"schema": "<View>"}), 422, "not valid XML"),
        (client.post("/setup", json={"schema": build_label_config(["other"])}), 422, "any of the model's"),
        (client.post("/predict", json={"tasks": [1]}), 422, "label_config"),
        (client.post("/webhook", json={"action": "START_TRAINING"}), 400, "mmfsod fit"),
        (client.post("/webhook", json={"action": "ANNOTATION_CREATED"}), 200, ""),
    ]:
        assert response.status_code == status and pattern in response.text


def test_label_config_matches_value_alias_and_predicted_values():
    label_config = """<View><Image name="img" value="$url"/>
        <RectangleLabels name="other" toName="img"><Label value="car"/></RectangleLabels>
        <RectangleLabels name="tag" toName="img"><View>
            <Label value="Cat"/><Label value="dog" alias="D"/>
            <Label value="Vehicle" predicted_values="bus, car"/>
        </View></RectangleLabels></View>"""
    control = find_rectangle_control(label_config, ["cat", "dog", "car", "bird"])
    assert control == ("tag", "img", "url", {"cat": "Cat", "dog": "D", "car": "Vehicle"})


@given(st.lists(st.text("aA ß<>&\"',é猫", min_size=1), min_size=1, unique=True))
def test_label_config_built_for_any_names_maps_each_to_itself(classes):
    control = find_rectangle_control(build_label_config(classes), classes)
    assert control.label_by_class == dict(zip(classes, classes, strict=True))
