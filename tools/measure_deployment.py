"""Measure a fitted model's ONNX files or its server, on the evaluation subset of a dataset.

    python tools/measure_deployment.py export MODEL BCCD
    python tools/measure_deployment.py serve MODEL BCCD --images 16

export  file size, AP50, and CPU seconds per image in onnxruntime on one thread, alternating between the files
serve   seconds per image of `annotate`, and of the server with eight clients in this process, alternating
"""

import argparse
import logging
import shutil
import socket
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import uvicorn

from mmfsod import FewShotDetector
from mmfsod.data.formats import load_dataset
from mmfsod.data.images import read_image
from mmfsod.data.records import Detections, LabelSet
from mmfsod.evaluation import evaluate
from mmfsod.files import read_json
from mmfsod.serve.app import create_app

CLIENT_COUNT = 8


def measure_export(
    detector: FewShotDetector, labels: LabelSet, directory: Path, precisions: list[str]
) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    paths = {name: detector.export(directory / f"{name}.onnx", precision=name) for name in precisions}
    sessions = {name: onnxruntime.InferenceSession(path, options) for name, path in paths.items()}
    detections, seconds = defaultdict(list), dict.fromkeys(precisions, 0.0)
    for record in labels.records:
        image = read_image(record.path, detector.info.value_ranges)
        for name, session in sessions.items():
            start = time.process_time()
            detections[name].append(Detections(*session.run(None, {"image": image})))
            seconds[name] += (time.process_time() - start) / len(labels.records)
    for name, path in paths.items():
        metrics = evaluate(labels, detections[name], detector.classes, "coco")
        accuracy = f"AP50 {metrics['AP50']:.1f}, AP {metrics['AP']:.1f}"
        print(f"{name}: {path.stat().st_size / 1e6:.1f} MB, {accuracy}, {seconds[name]:.2f} CPU seconds")


def measure_server(detector: FewShotDetector, labels: LabelSet, directory: Path, round_count: int) -> None:
    (directory / "images").mkdir()
    paths = [
        shutil.copy(record.path, directory / "images" / f"{index:06d}{record.path.suffix}")
        for index, record in enumerate(labels.records)
    ]
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(create_app(detector), log_level="warning"))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    client = httpx2.Client(
        base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=600, trust_env=False
    )

    def post_image(path: Path) -> list[object]:
        return (
            client.post("/detect", files={"file": (path.name, path.read_bytes())}).raise_for_status().json()
        )

    def run_clients() -> list[object]:
        with ThreadPoolExecutor(CLIENT_COUNT) as pool:
            return [entry for entries in pool.map(post_image, map(Path, paths)) for entry in entries]

    def run_annotate() -> list[object]:
        detector.annotate(directory / "images", directory / "out")
        return read_json(directory / "out" / "predictions.json")

    detector.predict(paths[0])
    runs, results = [("predict", run_annotate), ("server", run_clients)], {}
    totals: dict[tuple[str, str], float] = defaultdict(float)
    for index in range(round_count):
        for name, run in runs[:: -1 if index % 2 else 1]:
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            results[name] = run()
            totals[name, "wall"] += time.perf_counter() - wall_start
            totals[name, "CPU"] += time.process_time() - cpu_start
    print(f"Equal predictions: {results['predict'] == results['server']}")
    for clock in ("wall", "CPU"):
        predict, served = (totals[name, clock] / round_count / len(paths) for name, _ in runs)
        print(
            f"{clock} seconds: predict {predict:.3f}, server {served:.3f}; throughput {predict / served:.0%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("figure", choices=["export", "serve"])
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, help="use only this many images")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mmfsod").setLevel(logging.INFO)
    detector, subset = FewShotDetector.load(args.model), load_dataset(args.data).get_evaluation_subset()
    labels = LabelSet(subset.classes, subset.records[: args.images])
    with tempfile.TemporaryDirectory() as directory:
        if args.figure == "export":
            measure_export(detector, labels, Path(directory), args.precisions)
        else:
            measure_server(detector, labels, Path(directory), args.rounds)


if __name__ == "__main__":
    main()
