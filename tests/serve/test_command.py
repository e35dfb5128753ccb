import os
import re
import signal
import socket
import subprocess
import sys

import httpx2
import pytest

TOKEN = "0123456789abcdef"


@pytest.fixture(autouse=True)
def clear_secrets(monkeypatch):
    for name in ("MMFSOD_TOKEN", "LABEL_STUDIO_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.skipif(os.name == "nt", reason="needs SIGINT")
def test_serve_command_answers_on_loopback_and_stops_on_interrupt(detector, image_path, monkeypatch):
    monkeypatch.setenv("MMFSOD_TOKEN", TOKEN)
    arguments = [sys.executable, "-m", "mmfsod", "serve", detector.path, "--port", "0", "--score-thr", "0"]
    with subprocess.Popen(
        arguments,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
    ) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
            with httpx2.Client(base_url=url, timeout=120, trust_env=False) as client:
                assert client.get("/health").status_code == 401
                entries = client.post("/detect", content=image_path.read_bytes(), auth=("", TOKEN)).json()
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), process.stdout.read()) == (130, "")
        finally:
            process.kill()
    expected = detector.predict(image_path, 0).scores
    assert [entry["score"] for entry in entries] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "environment", "pattern"),
    [
        (["--host", "0.0.0.0"], {}, "needs a token"),
        (["--host", "0.0.0.0"], {"MMFSOD_TOKEN": " "}, "needs a token"),
        ([], {"MMFSOD_TOKEN": "short"}, "at least 16"),
        ([], {"MMFSOD_TOKEN": "é" * 20}, "ASCII"),
        (["--port", "70000"], {}, "from 0 to 65535"),
        (["--label-studio", "http://localhost:8080"], {}, "set LABEL_STUDIO_API_KEY"),
        (["--label-studio", "localhost:8080"], {"LABEL_STUDIO_API_KEY": "key"}, "an address such as"),
        ([], {}, "no model at"),
    ],
)
def test_serve_command_invalid_setting_names_cause(command, options, environment, pattern, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert pattern in command.get_error_message("serve", "missing", "--port", "0", *options)


def test_serve_command_port_in_use_names_port(command):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert f"Cannot listen on 127.0.0.1:{port}" in command.get_error_message(
            "serve", "missing", "--port", port
        )
