"""The FastAPI application: detection, health, and the page."""

import hashlib
import io
import json
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.middleware import Middleware
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from PIL import Image
from pydantic import BaseModel, Field
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect

from mmfsod import __version__
from mmfsod.api import FewShotDetector
from mmfsod.data.class_filter import resolve_classes
from mmfsod.data.in_memory import make_image_loader
from mmfsod.data.tiles import TileOption, validate_tile_option
from mmfsod.errors import UserError
from mmfsod.files import compute_file_checksum
from mmfsod.inference.streaming import resolve_score_threshold
from mmfsod.serve.label_studio import build_label_studio_router
from mmfsod.serve.label_studio_client import LabelStudioClient
from mmfsod.serve.middleware import AccessMiddleware, LoadLimitMiddleware
from mmfsod.serve.worker_pool import WorkerPool

MAX_BODY_BYTES = 64 * 2**20
MAX_PREVIEW_SIDE = 2048
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")
PAGE_DIRECTORY = Path(__file__).with_name("page")
CONTENT_SECURITY_POLICY = "default-src 'self'; img-src blob: data:; base-uri 'none'; frame-ancestors 'none'"
# `_read_upload` accepts two encodings, which FastAPI cannot derive from a signature.
_BINARY_SCHEMA = {"type": "string", "format": "binary"}
_UPLOAD_CONTENT = {
    "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _BINARY_SCHEMA}}},
    "application/octet-stream": {"schema": _BINARY_SCHEMA},
}
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    401: {"description": "The token is missing or wrong"},
    413: {"description": f"The body exceeds {MAX_BODY_BYTES // 2**20} MiB"},
    422: {"description": "The image is unreadable or has too many pixels, or a parameter is invalid"},
    503: {"description": "Too many requests are in progress"},
}


class DetectOptions(BaseModel, extra="forbid"):
    """The query parameters of /detect."""

    score_thr: float | None = Field(None, ge=0, le=1, description="Default: the score_thr of /health")
    file_name: str | None = Field(None, description="Default: the multipart file's name, or 'image'")


class Detection(BaseModel):
    """One entry of predictions.json."""

    file_name: str
    category: str
    bbox: tuple[float, float, float, float] = Field(description="x, y, width, height in the upright image")
    score: float


class Health(BaseModel):
    """The state of the server and the settings of its model."""

    status: str = "UP"
    classes: list[str]
    score_thr: float = Field(description="The default minimum score")
    model_version: str = Field(description="Changes with the model file and the detection options")


def create_app(
    detector: FewShotDetector,
    *,
    score_thr: float | None = None,
    classes: Collection[str] | None = None,
    tile: TileOption = "auto",
    token: str | None = None,
    allowed_hosts: Sequence[str] = LOOPBACK_HOSTS,
    label_studio: LabelStudioClient | None = None,
) -> FastAPI:
    """Build the application that serves `detector`.

    Args:
        detector: The model.
        score_thr: The default minimum score; by default the model's.
        classes: As in `FewShotDetector.predict`.
        tile: As in `FewShotDetector.predict`.
        token: The secret that every request must send.
        allowed_hosts: The accepted Host headers if there is no `token`. This prevents DNS rebinding.
        label_studio: The Label Studio instance to be an ML backend for.

    Returns:
        An ASGI application.
    """
    default_score_thr = resolve_score_threshold(detector.info, score_thr)
    classes = resolve_classes(classes, detector.classes)
    validate_tile_option(tile)
    predict = partial(detector.predict, score_thr=default_score_thr, classes=classes, tile=tile)
    model_version = _compute_model_version(detector.path, predict.keywords)
    health = Health(classes=classes, score_thr=default_score_thr, model_version=model_version)
    workers = WorkerPool()
    app = FastAPIOffline(
        title="mmfsod",
        version=__version__,
        redoc_url=None,
        max_body_size=MAX_BODY_BYTES,
        middleware=[
            Middleware(TrustedHostMiddleware, allowed_hosts=["*"] if token else allowed_hosts),
            Middleware(AccessMiddleware, token=token),
            Middleware(LoadLimitMiddleware),
        ],
        exception_handlers={
            UserError: lambda _, error: JSONResponse({"detail": str(error)}, 422),
            ClientDisconnect: lambda *_: Response(status_code=400),
        },
    )
    app.mount("/page", StaticFiles(directory=PAGE_DIRECTORY))
    app.include_router(build_label_studio_router(label_studio, predict, classes, model_version, workers))

    @app.get("/", include_in_schema=False)
    async def get_page() -> FileResponse:
        headers = {"Content-Security-Policy": CONTENT_SECURITY_POLICY}
        return FileResponse(PAGE_DIRECTORY / "index.html", headers=headers)

    @app.get("/health")
    async def get_health() -> Health:
        """Answers at once, also while images are queued."""
        return health

    @app.post(
        "/detect",
        response_model=list[Detection],
        responses=_ERROR_RESPONSES,
        openapi_extra={"requestBody": {"required": True, "content": _UPLOAD_CONTENT}},
    )
    async def detect_objects(
        request: Request, options: Annotated[DetectOptions, Query()]
    ) -> list[dict[str, Any]]:
        """Detect objects in one image, sent as the body or as a multipart file. The best comes first."""
        content, upload_name = await _read_upload(request)
        threshold = default_score_thr if options.score_thr is None else options.score_thr
        result = await workers.run_job(request, partial(predict, content, score_thr=threshold))
        return result.to_dicts(options.file_name or upload_name or "image")

    @app.post("/preview", include_in_schema=False)
    async def render_preview(request: Request) -> Response:
        """The image as the model sees it. Browsers cannot display TIFF or HEIC, or scale 16-bit samples."""
        content, _ = await _read_upload(request)
        return await workers.run_job(request, partial(_encode_preview, content, detector))

    return app


def _compute_model_version(path: Path, options: Mapping[str, Any]) -> str:
    """Label Studio keeps a task's predictions until this changes."""
    digest = hashlib.sha256(json.dumps([compute_file_checksum(path), options], sort_keys=True).encode())
    return f"mmfsod-{digest.hexdigest()[:12]}"


async def _read_upload(request: Request) -> tuple[bytes, str | None]:
    """Return the content of the image, and its name if it is a multipart file."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return await request.body(), None
    async with request.form(max_files=1, max_fields=1) as form:
        uploads = [value for _, value in form.multi_items()]
        if len(uploads) != 1 or not isinstance(uploads[0], UploadFile):
            raise HTTPException(
                400, "The form must hold one file and no other field. Put options in the URL."
            )
        return await uploads[0].read(), uploads[0].filename


def _encode_preview(content: bytes, detector: FewShotDetector) -> Response:
    image, buffer = Image.fromarray(make_image_loader(content, detector.info.value_ranges)()), io.BytesIO()
    headers = {"X-Image-Size": f"{image.width} {image.height}"}
    image.thumbnail((MAX_PREVIEW_SIDE, MAX_PREVIEW_SIDE))
    image.save(buffer, "JPEG", quality=90)
    return Response(buffer.getvalue(), headers=headers, media_type="image/jpeg")
