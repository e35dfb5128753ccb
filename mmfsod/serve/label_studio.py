"""Label Studio's ML-backend protocol. It calls GET /health and POST /setup before each POST /predict."""

import logging
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel, Field

from mmfsod.errors import UserError
from mmfsod.inference.result import DetectionResult
from mmfsod.serve.label_config import RectangleControl, build_label_config, find_rectangle_control
from mmfsod.serve.label_studio_client import LabelStudioClient
from mmfsod.serve.worker_pool import WorkerPool

# Label Studio sends all selected tasks in one request, and discards the response after 100 seconds. If a
# batch gets a single result, it requests each task separately instead.
MAX_TASKS_PER_REQUEST = 16

logger = logging.getLogger(__name__)


class SetupRequest(BaseModel):
    label_config: str = Field(alias="schema")


class Task(BaseModel):
    id: int | None = None
    data: dict[str, Any]


class PredictRequest(BaseModel):
    tasks: list[Task]
    label_config: str


class WebhookEvent(BaseModel):
    action: str = ""


def build_label_studio_router(
    client: LabelStudioClient | None,
    predict: Callable[[bytes], DetectionResult],
    classes: Sequence[str],
    model_version: str,
    workers: WorkerPool,
) -> APIRouter:
    """Build the routes of the protocol.

    Args:
        client: Downloads the images. Without it, the routes answer that `--label-studio` is missing.
        predict: Detects objects in the content of an image file.
        classes: The model's class names.
        model_version: The name under which Label Studio stores the predictions.
        workers: The pool that runs `predict`.

    Returns:
        A router to include at the application's root.
    """
    router = APIRouter(tags=["Label Studio"])
    warn_once = lru_cache(logger.warning)

    def parse_label_config(label_config: str) -> RectangleControl:
        """Label Studio shows only the status of an error response, so the cause is logged too."""
        try:
            if client is None:
                raise UserError("To be Label Studio's ML backend, start the server with --label-studio URL.")
            control = find_rectangle_control(label_config, classes)
        except UserError as error:
            logger.error("%s", error)
            raise
        if missing := [name for name in classes if name not in control.label_by_class]:
            warn_once(
                "The project has no label for these classes, which are left out: %s", ", ".join(missing)
            )
        return control

    @router.get("/label-config", response_class=Response)
    async def get_label_config() -> Response:
        """A labeling configuration with the model's classes, to paste into a project's settings."""
        return Response(build_label_config(classes), media_type="text/plain")

    @router.post("/setup")
    async def set_up_project(body: SetupRequest) -> dict[str, str]:
        """Check a project's labeling configuration. The host name and token in the request are ignored."""
        parse_label_config(body.label_config)
        return {"model_version": model_version}

    @router.post("/predict")
    async def predict_tasks(body: PredictRequest, request: Request) -> dict[str, list[list[dict[str, Any]]]]:
        """Return a list of predictions for each task. It is empty after an error, so none is stored."""
        control = parse_label_config(body.label_config)
        assert client is not None
        if len(body.tasks) > MAX_TASKS_PER_REQUEST:
            return {"results": [[]]}
        results: list[list[dict[str, Any]]] = []
        for task in body.tasks:
            try:
                if not isinstance(location := task.data.get(control.data_key), str):
                    raise UserError(f"Its data has no URL under {control.data_key!r}.")
                result = await workers.run_job(request, partial(predict, await client.fetch_image(location)))
                results.append([_build_prediction(result, control) | {"model_version": model_version}])
            except UserError as error:
                logger.error("Task %s has no prediction. %s", task.id, error)
                results.append([])
        return {"results": results}

    @router.post("/webhook")
    async def receive_webhook(event: WebhookEvent) -> None:
        """Acknowledge a project event. The server does not train."""
        if event.action == "START_TRAINING":
            message = "The server does not train. Export the project as JSON, and run `mmfsod fit` on it."
            logger.error("%s", message)
            raise HTTPException(400, message)

    return router


def _build_prediction(result: DetectionResult, control: RectangleControl) -> dict[str, Any]:
    """Coordinates are percentages of the upright image."""
    width, height = result.image_size
    regions = []
    for index, entry in enumerate(result.to_dicts()):
        if (label := control.label_by_class.get(entry["category"])) is None:
            continue
        percentages = 100 * np.array(entry["bbox"]) / (width, height, width, height)
        value = dict(zip(("x", "y", "width", "height"), percentages.tolist(), strict=True))
        regions.append(
            {
                "id": f"mmfsod{index}",
                "type": "rectanglelabels",
                "from_name": control.from_name,
                "to_name": control.to_name,
                "original_width": width,
                "original_height": height,
                "image_rotation": 0,
                "value": value | {"rotation": 0, "rectanglelabels": [label]},
                "score": entry["score"],
            }
        )
    # Label Studio can sort tasks by this score, so that the least certain ones are corrected first.
    return {"result": regions, "score": float(np.mean([region["score"] for region in regions] or 0))}
