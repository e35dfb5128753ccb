import io
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import pytest
from PIL import Image

from mmfsod.data import images
from mmfsod.errors import UserError
from mmfsod.serve import app, middleware

TOKEN = "0123456789abcdef"


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def send_raw_request(client, content_length, body):
    connection = socket.create_connection((client.base_url.host, client.base_url.port), timeout=60)
    connection.sendall(
        b"POST /detect HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % content_length + body
    )
    return connection


class BlockedPredict:
    """Replaces `predict` with one that waits for `release`."""

    def __init__(self, predict):
        self.predict, self.release, self.started, self.call_count = (
            predict,
            threading.Event(),
            threading.Semaphore(0),
            0,
        )

    def __call__(self, *args, **kwargs):
        self.call_count += 1
        self.started.release()
        assert self.release.wait(60)
        return self.predict(*args, **kwargs)


@pytest.fixture
def blocked_predict(detector, monkeypatch):
    blocked = BlockedPredict(detector.predict)
    monkeypatch.setattr(detector, "predict", blocked)
    return blocked


def test_detect_body_and_multipart_equal_predictions_json(start_server, detector, image_path, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(image_path).save(tmp_path / "rotated.jpg", exif=exif)
    Image.fromarray(np.asarray(Image.open(image_path))[..., 0] * np.uint16(16)).save(tmp_path / "deep.tif")
    client = start_server()
    for path in (image_path, tmp_path / "rotated.jpg", tmp_path / "deep.tif"):
        for score_thr in (None, 0):
            detector.annotate(path, tmp_path / "out", score_thr)
            expected = json.loads((tmp_path / "out" / "predictions.json").read_text())
            assert expected or score_thr is None
            params = {} if score_thr is None else {"score_thr": score_thr}
            response = client.post("/detect", params=params, files={"any": (path.name, path.read_bytes())})
            assert response.json() == expected
            # curl's default content type for --data-binary.
            headers = {"Content-Type": "application/x-www-form-urlencoded"}
            params["file_name"] = path.name
            response = client.post("/detect", params=params, content=path.read_bytes(), headers=headers)
            assert response.json() == expected


def test_detect_with_classes_and_tile_equals_predict(start_server, detector, image_path):
    options = dict(score_thr=0, classes=detector.classes[1:], tile=64)
    client, expected = start_server(**options), detector.predict(image_path, **options).to_dicts()
    assert client.post("/detect", content=image_path.read_bytes()).json() == expected != []
    assert client.get("/health").json()["classes"] == detector.classes[1:]
    with pytest.raises(UserError, match="tile size"):
        start_server(tile="large")


def test_detect_eight_clients_each_get_their_boxes(start_server, detector, scenes):
    client, paths = start_server(score_thr=0), [path for path, _, _ in scenes]
    with ThreadPoolExecutor(8) as pool:
        responses = pool.map(
            lambda path: client.post("/detect", content=path.read_bytes()).json(), paths * 16
        )
    assert list(responses) == [result.to_dicts() for result in detector.predict(paths, 0)] * 16


def test_detect_invalid_request_gets_4xx_and_server_continues(start_server, image_path, monkeypatch):
    client, content = start_server(), image_path.read_bytes()
    monkeypatch.setattr(images, "MAX_PIXELS", 20_000)
    multipart = {"Content-Type": "multipart/form-data; boundary=x"}
    pages = encode_image(
        Image.open(image_path), "TIFF", save_all=True, append_images=[Image.open(image_path)]
    )
    for status, pattern, options in [
        (422, "cannot be read", dict(content=b"")),
        (422, "cannot be read", dict(json={"image": "a.png"})),
        (422, "truncated", dict(content=content[:1000])),
        (422, "2 pages", dict(content=pages)),
        (422, "over 20,000 pixels", dict(content=encode_image(Image.new("L", (200, 200)), "PNG"))),
        (422, "score_thr", dict(content=content, params={"score_thr": "nan"})),
        (422, "score_thr", dict(content=content, params={"score_thr": 50})),
        (422, "threshold", dict(content=content, params={"threshold": 0.5})),
        (400, "one file", dict(files={"file": content}, data={"score_thr": "0.5"})),
        (400, "files", dict(files={"a": content, "b": content})),
        (400, "", dict(content=content, headers=multipart)),
        (400, "boundary", dict(content=content, headers={"Content-Type": "multipart/form-data"})),
    ]:
        response = client.post("/detect", **options)
        assert response.status_code == status, response.text
        assert pattern in str(response.json()["detail"]) and "mmfsod-" not in response.text
    assert client.post("/detect", content=content).status_code == 200


def test_detect_oversized_body_gets_413(start_server, monkeypatch):
    monkeypatch.setattr(app, "MAX_BODY_BYTES", 1000)
    client = start_server()
    with send_raw_request(client, 1001, b"") as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert client.post("/detect", content=iter([bytes(600)] * 2)).status_code == 413


def test_detect_stalled_upload_gets_408_and_frees_its_slot(start_server, image_path, monkeypatch):
    monkeypatch.setattr(middleware, "MAX_PENDING_REQUESTS", 1)
    client = start_server()
    with monkeypatch.context() as patch:
        patch.setattr(middleware, "UPLOAD_TIMEOUT_SECONDS", 0.05)
        with send_raw_request(client, 1000, b"x") as connection:
            assert connection.recv(100).startswith(b"HTTP/1.1 408")
    assert client.post("/detect", content=image_path.read_bytes()).status_code == 200


def test_detect_excess_requests_get_503_while_health_answers(
    start_server, blocked_predict, image_path, monkeypatch
):
    monkeypatch.setattr(middleware, "MAX_PENDING_REQUESTS", 3)
    client = start_server()
    with ThreadPoolExecutor(5) as pool:
        futures = as_completed(
            [pool.submit(client.post, "/detect", content=image_path.read_bytes()) for _ in range(5)]
        )
        rejected = [next(futures).result() for _ in range(2)]
        assert client.get("/health").json()["status"] == "UP"
        blocked_predict.release.set()
        assert [future.result().status_code for future in futures] == [200] * 3
    assert [(response.status_code, response.headers["Retry-After"]) for response in rejected] == [
        (503, "1")
    ] * 2


def test_detect_client_disconnected_in_queue_is_skipped(start_server, blocked_predict, image_path, caplog):
    client, content = start_server(), image_path.read_bytes()
    with ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            pool.submit(client.post, "/detect", content=content)
            assert blocked_predict.started.acquire(timeout=60)
        with send_raw_request(client, len(content), content) as connection:
            client.get("/health")
            connection.shutdown(socket.SHUT_WR)
            assert connection.recv(1) == b""
        blocked_predict.release.set()
    assert client.post("/detect", content=content).status_code == 200
    assert blocked_predict.call_count == 3
    assert not [record for record in caplog.records if record.exc_info]


def test_server_without_token_accepts_only_loopback_host_names(start_server):
    client = start_server()
    hosts = {
        "localhost:1": 200,
        "[::1]:1": 200,
        "127.0.0.1": 200,
        "localhost.invalid": 400,
        "a.invalid:1": 400,
    }
    assert {host: client.get("/health", headers={"Host": host}).status_code for host in hosts} == hosts


def test_server_post_from_another_origin_gets_403(start_server, image_path):
    client = start_server()
    for status, headers in [
        (403, {"Origin": "http://a.invalid"}),
        (403, {"Origin": "null"}),
        (403, {"Sec-Fetch-Site": "same-site"}),
        (200, {"Origin": str(client.base_url)}),
        (200, {"Origin": "https://proxy.invalid", "Sec-Fetch-Site": "same-origin"}),
    ]:
        assert client.post("/detect", content=image_path.read_bytes(), headers=headers).status_code == status


def test_server_with_token_requires_it_on_every_route(start_server):
    client = start_server(token=TOKEN)
    paths = [*client.get("/openapi.json", auth=("any", TOKEN)).json()["paths"], "/", "/docs", "/preview"]
    assert "/detect" in paths
    for path in paths:
        assert client.get(path).status_code == client.post(path).status_code == 401
    for value in (
        TOKEN,
        "Bearer",
        f"Bearer {TOKEN}x",
        f"Basic {TOKEN}",
        "Basic a",
        b"Bearer \xe9",
        b"Basic \xe9",
    ):
        assert client.get("/health", headers={"Authorization": value}).status_code == 401
    headers = {"Authorization": f"bearer {TOKEN}", "Host": "gpu-server.invalid"}
    assert client.get("/health", headers=headers).status_code == 200


def test_health_model_version_depends_on_threshold(start_server, detector):
    first, second, third = (start_server(score_thr=value).get("/health").json() for value in (0.2, 0.2, 0.4))
    assert first == second and first["model_version"] != third["model_version"]
    assert (third["classes"], third["score_thr"]) == (detector.classes, 0.4)


def test_docs_page_loads_only_local_files(start_server):
    client = start_server()
    addresses = re.findall(r'(?:src|href)="(.*?)"', client.get("/docs").text)
    assert addresses and all(re.match(r"/\w", address) for address in addresses)
    assert all(client.get(address).status_code == 200 for address in addresses)
