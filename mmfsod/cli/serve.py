"""Serve a model over HTTP: a detection API, a page to try it, and an ML backend for Label Studio.

If MMFSOD_TOKEN is set, every request must send it. A --host other than a loopback address requires it.
--label-studio requires an access token in LABEL_STUDIO_API_KEY.
"""

import argparse
import os
import socket
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path

from mmfsod.cli._inference import add_inference_options
from mmfsod.errors import UserError

REQUIRED_PACKAGES = ("fastapi", "fastapi-offline", "httpx2", "python-multipart", "uvicorn")
MIN_TOKEN_LENGTH = 16
SHUTDOWN_TIMEOUT_SECONDS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="a model.safetensors, or its directory")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=9090, help="0 selects a free port (default: %(default)s)")
    parser.add_argument("--score-thr", type=float, metavar="X", help="default: the model's threshold")
    add_inference_options(parser, "report only these classes")
    parser.add_argument(
        "--label-studio", metavar="URL", help="be the ML backend of the Label Studio at this address"
    )


def run(args: argparse.Namespace) -> None:
    if missing := [name for name in REQUIRED_PACKAGES if not find_spec(name.replace("-", "_"))]:
        raise UserError(
            f"Serving needs the packages of the extra 'serve'. Run: pip install {' '.join(missing)}"
        )
    import uvicorn

    from mmfsod.serve.label_studio_client import LabelStudioClient

    token, label_studio = _read_secret("MMFSOD_TOKEN"), None
    if token and len(token) < MIN_TOKEN_LENGTH:
        raise UserError(f"MMFSOD_TOKEN has {len(token)} characters; use at least {MIN_TOKEN_LENGTH}.")
    if args.label_studio is not None:
        if not (api_key := _read_secret("LABEL_STUDIO_API_KEY")):
            raise UserError(
                "--label-studio needs a token to download images. Create a personal access token under "
                "Account & Settings in Label Studio, and set LABEL_STUDIO_API_KEY to it."
            )
        label_studio = LabelStudioClient(args.label_studio, api_key)

    # Before the slow imports, so that a port in use is reported at once.
    with _open_socket(args.host, args.port, has_token=bool(token)) as listener:
        from mmfsod.api import FewShotDetector
        from mmfsod.serve.app import LOOPBACK_HOSTS, create_app

        address, port = listener.getsockname()[:2]
        host = f"[{address}]" if ":" in address else address
        app = create_app(
            FewShotDetector.load(args.model, device=args.device),
            score_thr=args.score_thr,
            classes=args.classes,
            tile=args.tile,
            token=token,
            allowed_hosts=[*LOOPBACK_HOSTS, host, args.host],
            label_studio=label_studio,
        )
        print(f"Serving {args.model} at http://{host}:{port}. Press Ctrl-C to stop.", flush=True)
        config = uvicorn.Config(
            app, log_level="warning", ws="none", timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS
        )
        uvicorn.Server(config).run([listener])


def _read_secret(variable: str) -> str:
    """Secrets are not options, because other users can read a process's command line."""
    value = os.environ.get(variable, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise UserError(f"{variable} is sent in an HTTP header, so it must be printable ASCII.")
    return value


def _open_socket(host: str, port: int, has_token: bool) -> socket.socket:
    if not 0 <= port <= 65535:
        raise UserError(f"--port is {port}; it must be from 0 to 65535.")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (has_token or ip_address(address[0]).is_loopback):
            raise UserError(
                f"--host {host} is reachable from other machines, so it needs a token. Set MMFSOD_TOKEN to "
                f"a random string of at least {MIN_TOKEN_LENGTH} characters."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port."
        ) from error
    # asyncio sets this only on sockets that it creates. Without it, each response is delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
