"""Run the labeling loop against a real Label Studio: predictions, submission in its editor, export, fit.

    python tools/check_label_studio.py ENV/bin/label-studio MODEL IMAGES --out DIR

Label Studio runs on loopback with a new database in DIR, and with its telemetry off. Chromium opens the first
task and submits its predicted boxes. DIR receives editor.png, export.json and exchange.json: the requests of
Label Studio, which tests/serve replays.
"""

import argparse
import json
import os
import secrets
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
import uvicorn
from fastapi import FastAPI, Request
from playwright.sync_api import Page, sync_playwright

from mmfsod import FewShotDetector
from mmfsod.cli import _options
from mmfsod.data.formats import load_dataset
from mmfsod.data.media import find_files
from mmfsod.data.records import boxes_to_xyxy
from mmfsod.files import write_json
from mmfsod.serve.app import create_app
from mmfsod.serve.label_config import build_label_config
from mmfsod.serve.label_studio_client import LabelStudioClient

USER_NAME = "mmfsod@example.com"
STARTUP_TIMEOUT_SECONDS = 900
SETTINGS = {
    "COLLECT_ANALYTICS": "false",
    "LATEST_VERSION_CHECK": "false",
    "SENTRY_DSN": "",
    "FRONTEND_SENTRY_DSN": "",
    # The default list of addresses that Label Studio does not connect to includes loopback.
    "USE_DEFAULT_BANNED_SUBNETS": "false",
    "USER_ADDITIONAL_BANNED_SUBNETS": (
        "10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,169.254.0.0/16,fc00::/7,fe80::/10"
    ),
    "LOCAL_FILES_SERVING_ENABLED": "true",
}


@contextmanager
def run_label_studio(executable: Path, directory: Path, images: Path, password: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    settings = SETTINGS | dict(
        BASE_DATA_DIR=directory,
        LOCAL_FILES_DOCUMENT_ROOT=images.parent,
        USERNAME=USER_NAME,
        PASSWORD=password,
    )
    environment = os.environ | {f"LABEL_STUDIO_{key}": str(value) for key, value in settings.items()}
    command = [str(executable), "start", "--no-browser", "--internal-host", "127.0.0.1", "--port", str(port)]
    directory.mkdir(parents=True)
    with (
        (directory / "log.txt").open("w") as log,
        subprocess.Popen(command, env=environment, cwd=directory, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
            while True:
                with suppress(httpx2.TransportError):
                    httpx2.get(f"{url}/health/", trust_env=False)
                    break
                assert process.poll() is None and time.monotonic() < deadline, f"See {log.name}."
                time.sleep(1)
            yield url
        finally:
            process.terminate()


def start_backend(app: FastAPI, requests: list[dict[str, Any]]) -> str:
    """Serve `app` in a thread, and append each request and its status to `requests`."""

    @app.middleware("http")
    async def record_request(request: Request, call_next: Any) -> Any:
        body = json.loads(await request.body() or "{}")
        body |= dict.fromkeys(body.keys() & {"access_token", "hostname"}, "REDACTED")
        response = await call_next(request)
        entry = dict(method=request.method, path=request.url.path, body=body, status=response.status_code)
        if entry not in requests and request.url.path != "/webhook":
            requests.append(entry)
        return response

    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def run_labeling_loop(
    page: Page, url: str, detector: FewShotDetector, images: Path, out: Path, legacy_token: bool
) -> Any:
    """Return the recorded exchange. `page` is signed in, and its session authenticates the API calls."""

    def call_api(method: str, path: str, **options: Any) -> Any:
        response = page.request.fetch(f"{url}/api/{path}", method=method, timeout=0, **options)
        assert response.ok, response.text()
        return response.json()

    requests: list[dict[str, Any]] = []
    call_api(
        "POST", "jwt/settings", data=dict(api_tokens_enabled=True, legacy_api_tokens_enabled=legacy_token)
    )
    api_key = call_api("GET", "current-user/token") if legacy_token else call_api("POST", "token/")
    token, client = secrets.token_urlsafe(), LabelStudioClient(url, api_key["token"])
    backend_url = start_backend(create_app(detector, token=token, label_studio=client), requests)
    settings = dict(title="mmfsod", label_config=build_label_config(detector.classes))
    project = call_api("POST", "projects/", data=settings)["id"]
    # The first image is uploaded, and the others come from Local Files storage.
    files = find_files(images)
    name, path = next(iter(files.items()))
    upload = {"file": dict(name=name, mimeType="application/octet-stream", buffer=path.read_bytes())}
    call_api("POST", f"projects/{project}/import", multipart=upload)
    call_api("POST", "storages/localfiles/", data=dict(project=project, path=str(images), use_blob_urls=True))
    tasks = [{"image": f"/data/local-files/?d={images.name}/{name}"} for name in list(files)[1:]]
    call_api("POST", f"projects/{project}/import", data=tasks)
    credentials = dict(auth_method="BASIC_AUTH", basic_auth_user="mmfsod", basic_auth_pass=token)
    call_api("POST", "ml/", data=dict(project=project, title="mmfsod", url=backend_url, **credentials))
    selection = {"selectedItems": {"all": True, "excluded": []}}
    call_api("POST", f"dm/actions?id=retrieve_tasks_predictions&project={project}", data=selection)
    predictions = call_api("GET", f"predictions/?project={project}")
    assert len(predictions) == len(files), f"{len(predictions)} of {len(files)} tasks have a prediction"

    page.goto(f"{url}/projects/{project}/data")
    page.get_by_text("Label All Tasks").click()
    page.locator("canvas").first.wait_for()
    page.wait_for_load_state("networkidle")
    page.screenshot(path=out / "editor.png")
    with page.expect_response(lambda r: r.request.method == "POST" and "/annotations" in r.url):
        page.get_by_text("Submit", exact=True).click()
    export = call_api("GET", f"projects/{project}/export?exportType=JSON")
    version = call_api("GET", "version/")["release"]
    return dict(label_studio_version=version, requests=requests, export=export)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("executable", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path, help="a directory with two or more images")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--legacy-token", action="store_true", help="instead of a personal access token")
    parser.add_argument("--base", type=Path, help="as for `mmfsod fit`")
    parser.add_argument("--cfg-options", nargs="+", default=[], help="as for `mmfsod fit`")
    args = parser.parse_args()
    images, out, password = args.images.resolve(), args.out.resolve(), secrets.token_urlsafe()
    detector = FewShotDetector.load(args.model)
    with (
        run_label_studio(args.executable.absolute(), out / "label-studio", images, password) as url,
        sync_playwright() as playwright,
    ):
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(180_000)
        page.route(lambda address: not address.startswith((url, "blob:")), lambda route: route.abort())
        page.goto(f"{url}/user/login/")
        page.fill("#email", USER_NAME)
        page.fill("#password", password)
        page.press("#password", "Enter")
        page.wait_for_url(lambda address: "login" not in address)
        exchange = run_labeling_loop(page, url, detector, images, out, args.legacy_token)
    write_json(out / "exchange.json", exchange)
    write_json(out / "export.json", exchange["export"])

    [record] = load_dataset(out / "export.json", images).training_part().records
    expected = detector.predict(record.path)
    assert [box.label for box in record.boxes] == expected.names
    error = np.abs(boxes_to_xyxy(record.boxes) - expected.boxes).max()
    assert error < 0.01, error
    print(f"Exported the {len(record.boxes)} predicted boxes of {record.name}, within {error:.1g} pixels.")
    overrides = _options.parse_overrides(args)
    print(
        FewShotDetector.fit(
            out / "export.json", out / "fit", images=images, base=args.base, overrides=overrides
        ).summary
    )


if __name__ == "__main__":
    main()
