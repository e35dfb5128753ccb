import socket
import threading
from contextlib import ExitStack

import httpx2
import pytest
import uvicorn
from own_data import QUICK, TINY_VIT, write_scenes

from mmfsod import FewShotDetector
from mmfsod.serve.app import create_app

MARKUP_NAMES = {"red": '<img src=x onerror="document.title=1">', "green": "</td><b>R&D's</b>"}


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Three images, 0.png to 2.png, each with its boxes and class names."""
    records = write_scenes(tmp_path_factory.mktemp("scenes"), [["red", "green"], ["green"], ["red"]]).records
    return [
        (record.path, [box.xyxy for box in record.boxes], [MARKUP_NAMES[box.label] for box in record.boxes])
        for record in records
    ]


@pytest.fixture(scope="session")
def image_path(scenes):
    return scenes[0][0]


@pytest.fixture(scope="session")
def detector(scenes, tmp_path_factory):
    """A model whose class names are markup, and whose threshold keeps some of its boxes."""
    overrides = QUICK | TINY_VIT | {"offsets.min_iou": 0.1}
    out = tmp_path_factory.mktemp("model")
    detector = FewShotDetector.fit(scenes, out, recipe="proto_dinov2-s_custom_base", overrides=overrides)
    detector.info.score_thr = float(detector.predict(scenes[0][0], 0).scores[5:7].mean())
    return detector


@pytest.fixture
def start_server(detector):
    """Start uvicorn on a free loopback port, with the keywords of `create_app`, and return a client of it."""

    def start(**options):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        config = uvicorn.Config(create_app(detector, **options), log_config=None, timeout_graceful_shutdown=5)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        return stack.enter_context(httpx2.Client(base_url=url, timeout=120, trust_env=False))

    with ExitStack() as stack:
        yield start
