"""The validation loop, which scores the model on held-out images during training."""

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.dist import all_gather_object, broadcast_object_list, get_dist_info, is_main_process
from mmengine.runner import BaseLoop

from mmfsod.config.schema import RunConfig
from mmfsod.data.loader import build_dataloader
from mmfsod.data.records import Detections, LabelSet
from mmfsod.data.training_set import SampleIndex, TrainingSet
from mmfsod.evaluation import evaluate
from mmfsod.evaluation.metrics import MEASURES
from mmfsod.progress import track_progress


class ValidationLoop(BaseLoop):
    """Scores the model as `mmfsod test` does, and calls mmengine's validation hook points.

    Args:
        runner: A `FewShotRunner`.
        cfg: Gives the image size and the number of loader processes.
        labels: The held-out images, with the boxes of the model's classes.
        metric: "voc07" or "coco".
        novel: The novel classes.
    """

    def __init__(
        self, runner: Any, cfg: RunConfig, labels: LabelSet, metric: str, novel: tuple[str, ...]
    ) -> None:
        self._runner, self.labels, self.metric, self.novel = runner, labels, metric, novel
        rank, world_size = get_dist_info()
        images = TrainingSet(labels, [dict(type="ResizeTo", **cfg.test_size)])
        batches = [[SampleIndex(index, seed=0)] for index in range(rank, len(images), world_size)]
        self.dataloader = build_dataloader(images, batches, cfg.batch.workers)

    def run(self) -> Mapping[str, float]:
        """Return the mean AP values in percent, such as `AP50` and `nAP50`, on every rank."""
        runner = self.runner
        runner.call_hook("before_val")
        runner.call_hook("before_val_epoch")
        self._invalidate_derived_weights()
        runner.model.eval()
        batches = track_progress(self.dataloader, "Validating")
        shards = all_gather_object([self.run_iter(index, batch) for index, batch in enumerate(batches)])
        metrics: list[Any] = [None]
        if is_main_process():
            indices = range(len(self.labels.records))
            detections = [shards[index % len(shards)][index // len(shards)] for index in indices]
            scores = evaluate(self.labels, detections, self.labels.classes, self.metric, self.novel)
            prefixes = ("", "n", "b") if scores["novel"] else ("",)
            names = [prefix + measure for prefix in prefixes for measure in MEASURES[self.metric]]
            metrics = [{name: scores[name] for name in names if scores[name] is not None}]
        broadcast_object_list(metrics)
        runner.call_hook("after_val_epoch", metrics=metrics[0])
        runner.call_hook("after_val")
        self._invalidate_derived_weights()
        runner.model.train()
        return metrics[0]

    @torch.no_grad()
    def run_iter(self, index: int, examples: Any) -> Detections:
        self.runner.call_hook("before_val_iter", batch_idx=index, data_batch=examples)
        ((image, sample),) = examples
        outputs = self.runner.detector([image], [sample], mode="predict")
        self.runner.call_hook("after_val_iter", batch_idx=index, data_batch=examples, outputs=outputs)
        instances = outputs[0].pred_instances.cpu().numpy()
        return Detections(instances.bboxes, instances.scores, instances.labels)

    def _invalidate_derived_weights(self) -> None:
        """`EMAHook` swaps weights through `.data`, which `Memo` cannot detect."""
        torch.autograd.graph.increment_version(list(self.runner.detector.state_dict().values()))
