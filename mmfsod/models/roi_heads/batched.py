"""The RoI head of every recipe: any MMDetection box head, with optional contrast and rescoring."""

import inspect
from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from mmdet.models.roi_heads import BaseRoIExtractor, BBoxHead, StandardRoIHead
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_flip
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from mmfsod.errors import UserError
from mmfsod.models.config_utils import fill_config, validate_box_coder, validate_section
from mmfsod.models.roi_heads.incremental import select_incremental_detections
from mmfsod.models.roi_heads.prototype.matcher import Candidates
from mmfsod.models.structures import BoxOutputs, FeatureMaps, Proposals, RoISet, Targets, rescale_boxes
from mmfsod.models.task_modules.sampling import assign_and_sample, complete_train_cfg, compute_label_weights
from mmfsod.ops.boxes import clip_boxes, to_rois

# MMDetection's box heads do not return their embeddings, but all of them pass these to `fc_cls`. The variable
# is set only within `_bbox_forward`, and per thread, since several threads may predict with one model.
_EMBEDDINGS: ContextVar[list[Tensor]] = ContextVar("embeddings")


def _record_embeddings(classifier: Any, inputs: tuple[Tensor, ...]) -> None:
    _EMBEDDINGS.get([]).append(inputs[0])


@MODELS.register_module()
class BatchedRoIHead(StandardRoIHead):
    """A `StandardRoIHead` for boxes that processes a batch at once. Subclasses override `proposal_loss`.

    Args:
        bbox_roi_extractor: One of mmfsod's or MMDetection's RoI extractors.
        bbox_head: A `BBoxHead`.
        train_cfg: The model's `train_cfg.rcnn`.
        test_cfg: The model's `test_cfg.rcnn`. Beyond MMDetection's keys, `refine` is a number of extra
            regression passes, and `select_detections` reads `part_penalty`.
        contrast: FSCE's contrastive head on the embeddings.
        scorer: A module that replaces the classifier's scores, such as `PrototypeScorer`.
        previous_class_counts: The number of classes before each addition of classes, in ascending order.
        shared_head: MMDetection's layers between the extractor and the box head.
        init_cfg: MMDetection's initialization config.
    """

    def __init__(
        self,
        bbox_roi_extractor: dict[str, Any],
        bbox_head: dict[str, Any],
        train_cfg: Any = None,
        test_cfg: Any = None,
        contrast: dict[str, Any] | None = None,
        scorer: dict[str, Any] | None = None,
        previous_class_counts: Sequence[int] = (),
        shared_head: dict[str, Any] | None = None,
        init_cfg: Any = None,
    ) -> None:
        validate_section(train_cfg, "train_cfg.rcnn", self)
        validate_section(test_cfg, "test_cfg.rcnn", self)
        super().__init__(
            bbox_roi_extractor,
            bbox_head,
            shared_head=shared_head,
            train_cfg=train_cfg and ConfigDict(complete_train_cfg(train_cfg, type(self))),
            test_cfg=test_cfg,
            init_cfg=init_cfg,
        )
        self._validate_bbox_head(bool(scorer), bool(previous_class_counts))
        self.bbox_head.fc_cls.register_forward_pre_hook(_record_embeddings)
        self.num_classes = self.bbox_head.num_classes
        self.class_counts = (*previous_class_counts, self.num_classes)
        self.contrast = self.build_on_embeddings(contrast, "contrast")
        self.scorer = self.build_on_embeddings(scorer, "scorer", num_classes=self.num_classes)

    def _validate_bbox_head(self, has_scorer: bool, has_increments: bool) -> None:
        head = self.bbox_head
        inputs = [p for p in inspect.signature(head.forward).parameters.values() if p.default is p.empty]
        if not (
            isinstance(head, BBoxHead) and len(inputs) == 1 and {"fc_cls", "fc_reg"} <= head._modules.keys()
        ):
            raise UserError(
                f"{type(self).__name__} needs a box head with one input and the layers fc_cls and fc_reg. "
                f"Use {type(head).__name__} with its RoI head from MMDetection."
            )
        validate_box_coder(head.bbox_coder, "model.roi_head.bbox_head")
        if has_scorer and not head.reg_class_agnostic:
            raise UserError("a scorer needs one box per RoI. Set roi_head.bbox_head.reg_class_agnostic=True.")
        if head.custom_cls_channels and (has_scorer or has_increments):
            loss_name = type(head.loss_cls).__name__
            raise UserError(
                f"a scorer and added classes need softmax logits, which {loss_name} does not train."
            )

    def build_on_embeddings(self, cfg: dict[str, Any] | None, key: str = "contrast", **arguments: Any) -> Any:
        """Build the module at `key`, whose `in_channels` is the width of the embeddings. None stays None."""
        width = self.bbox_head.fc_cls.in_features
        return cfg and MODELS.build(fill_config(cfg, f"model.roi_head.{key}", in_channels=width, **arguments))

    def loss(
        self,
        x: Sequence[Tensor],
        rpn_results_list: Sequence[InstanceData],
        batch_data_samples: Sequence[DetDataSample],
    ) -> dict[str, Tensor]:
        """Sample RoIs from the proposals and the ground truth, and compute the losses."""
        maps = FeatureMaps.from_inputs(x, batch_data_samples)
        targets = Targets.from_samples(batch_data_samples, maps[0].device)
        sampled = self.sample_rois(maps, Proposals.from_instances(rpn_results_list), targets)
        return self.compute_losses(maps, sampled, targets)

    def predict(
        self,
        x: Sequence[Tensor],
        rpn_results_list: Sequence[InstanceData],
        batch_data_samples: Sequence[DetDataSample],
        rescale: bool = False,
        mirrored: tuple[FeatureMaps, Sequence[InstanceData]] | None = None,
    ) -> list[InstanceData]:
        """Detect objects.

        Args:
            x: The pyramid.
            rpn_results_list: Each image's proposals.
            batch_data_samples: The images' metadata.
            rescale: Return boxes in the pixels of the original image.
            mirrored: The maps and proposals of a horizontally flipped view, whose boxes join the NMS.

        Returns:
            Each image's `bboxes`, `scores` and `labels`, by descending score. The metainfo `extra_proposals`
            holds the (N, 4) proposals of the scorer's matcher, if there is one.
        """
        maps, proposals = (
            FeatureMaps.from_inputs(x, batch_data_samples),
            Proposals.from_instances(rpn_results_list),
        )
        increments, extended = self.predict_increments(maps, proposals)
        if mirrored:
            views = self.predict_increments(mirrored[0], Proposals.from_instances(mirrored[1]))[0]
            for index, ((boxes, scores), view) in enumerate(zip(increments, views, strict=True)):
                flipped = bbox_flip(view[0], (None, mirrored[0].image_sizes[:1, 0]))
                flipped = clip_boxes(flipped, maps.image_sizes[:, None, None])
                increments[index] = torch.cat([boxes, flipped], dim=1), torch.cat([scores, view[1]], dim=1)
        results, start = [], proposals.boxes.shape[1]
        for image, sample in enumerate(batch_data_samples):
            per_increment = [(boxes[image], scores[image]) for boxes, scores in increments]
            boxes, scores, labels = select_incremental_detections(per_increment, self.test_cfg)
            boxes = rescale_boxes(boxes, sample) if rescale else boxes
            results.append(InstanceData(bboxes=boxes, scores=scores, labels=labels))
            if extended is not proposals:
                extra = extended.boxes[image, start:][extended.valid[image, start:]].detach()
                results[-1].set_field(extra, "extra_proposals", field_type="metainfo")
        return results

    def extract_roi_features(self, x: Sequence[Tensor], rois: Tensor) -> Tensor:
        """Return the box head's (R, D, S, S) input for (R, 5) `rois`."""
        maps, extractor = FeatureMaps.from_inputs(x), self.bbox_roi_extractor
        if isinstance(extractor, BaseRoIExtractor):
            if torch.jit.is_tracing():
                raise UserError(f"ONNX export needs PyramidRoIExtractor, not {type(extractor).__name__}.")
            maps = maps[: extractor.num_inputs].to_float32()
        features = extractor(maps, rois)
        return self.shared_head(features) if self.with_shared_head else features

    def _bbox_forward(self, x: Sequence[Tensor], rois: Tensor) -> dict[str, Tensor]:
        """Return MMDetection's `cls_score`, `bbox_pred` and `bbox_feats`, and also the `embeddings`."""
        features = self.extract_roi_features(x, rois)
        embeddings: list[Tensor] = []
        with _EMBEDDINGS.set(embeddings):
            logits, deltas = self.bbox_head(features)
        return dict(
            cls_score=logits.float(), bbox_pred=deltas.float(), bbox_feats=features, embeddings=embeddings[0]
        )

    def forward_rois(self, maps: FeatureMaps, rois: Tensor) -> BoxOutputs:
        """Run the extractor and the box head on (R, 5) `rois`."""
        results = self._bbox_forward(maps, rois)
        return BoxOutputs(results["cls_score"], results["bbox_pred"], results["embeddings"])

    def decode(self, maps: FeatureMaps, rois: Tensor, deltas: Tensor) -> Tensor:
        """Return the (R, C or 1, 4) boxes, clipped to their images."""
        boxes = self.bbox_head.bbox_coder.decode(rois[:, 1:], deltas).unflatten(1, (-1, 4))
        return clip_boxes(boxes, maps.image_sizes[rois[:, 0].long(), None])

    def sample_rois(self, maps: FeatureMaps, proposals: Proposals, targets: Targets) -> RoISet:
        """Assign the proposals to the ground truth and sample them."""
        return self.sample_with_indices(maps, proposals, targets)[0]

    def sample_with_indices(
        self, maps: FeatureMaps | None, proposals: Proposals, targets: Targets
    ) -> tuple[RoISet, tuple[Tensor, Tensor]]:
        """Also return each RoI's image, and its index among that image's G + P boxes.

        Only a scorer or a sampler that mines hard examples needs `maps`.
        """
        boxes = torch.cat([targets.boxes, proposals.boxes], dim=1)
        adds_gt = bool(getattr(self.bbox_sampler, "add_gt_as_proposals", False))
        valid = torch.cat([targets.valid & adds_gt, proposals.valid], dim=1)
        find_excluded = self.scorer and partial(self.scorer.find_unlabeled_boxes, maps, boxes)
        image, box, positive, target, iou, _ = assign_and_sample(
            self.bbox_assigner, self.bbox_sampler, boxes, valid, targets, None, maps, find_excluded
        )
        labels = torch.where(positive, targets.labels[image, target], self.num_classes)
        return RoISet(to_rois(boxes)[image, box], labels, targets.boxes[image, target], iou), (image, box)

    def compute_losses(self, maps: FeatureMaps, sampled: RoISet, targets: Targets) -> dict[str, Tensor]:
        """Run the head on the sampled RoIs, and compute all losses."""
        return self.proposal_loss(maps, sampled, self.forward_rois(maps, sampled.rois), targets)

    def proposal_loss(
        self, maps: FeatureMaps, sampled: RoISet, outputs: BoxOutputs, targets: Targets
    ) -> dict[str, Tensor]:
        """Compute the losses of the sampled RoIs from the box head's `outputs` for them."""
        losses = self.compute_box_loss(sampled, outputs)
        if self.contrast:
            features = self.get_contrast_features(maps, sampled, outputs)
            losses["loss_contrast"], losses["contrast_rows"] = self.contrast(
                features, sampled.labels, sampled.iou
            )
        if self.scorer:
            regressed = self.decode(maps, sampled.rois, outputs.deltas.detach())[:, 0]
            losses.update(self.scorer.loss(maps, sampled, outputs, regressed, targets))
        return losses

    def get_contrast_features(self, maps: FeatureMaps, sampled: RoISet, outputs: BoxOutputs) -> Tensor:
        """Return the (R, D) input of the `contrast` head."""
        return outputs.embeddings

    def compute_box_loss(self, sampled: RoISet, outputs: BoxOutputs) -> dict[str, Tensor]:
        """Compute the box head's losses. For an empty set they are 0, and still in the autograd graph."""
        head, (rois, labels, targets, _) = self.bbox_head, sampled
        if not head.reg_decoded_bbox:
            targets = head.bbox_coder.encode(rois[:, 1:], targets)
        weights = compute_label_weights(labels < self.num_classes, self.train_cfg)
        losses = head.loss(
            outputs.logits, outputs.deltas, rois, labels, weights, targets, torch.ones_like(targets)
        )
        # SeesawLoss returns two terms, and an empty set none.
        terms = [losses.pop(name) for name in list(losses) if name.startswith("loss_cls")] or [
            outputs.logits.sum()
        ]
        return {"loss_cls": sum(terms[1:], terms[0])} | {
            name: losses[name] for name in losses if "loss" in name
        }

    def regress_boxes(
        self, maps: FeatureMaps, proposals: Proposals, class_count: int | None = None
    ) -> tuple[Tensor, BoxOutputs]:
        """Return the (B * P, C or 1, 4) boxes after `test_cfg.refine` extra passes, and the last outputs.

        The extra passes start from the mean box of the first `class_count` classes, by default of all.
        """
        rois = to_rois(proposals.boxes).flatten(0, 1)
        outputs = self.forward_rois(maps, rois)
        for _ in range(self.test_cfg.get("refine", 0)):
            boxes = self.decode(maps, rois, outputs.deltas)[:, :class_count]
            rois = torch.cat([rois[:, :1], boxes.mean(1)], dim=1)
            outputs = self.forward_rois(maps, rois)
        return self.decode(maps, rois, outputs.deltas), outputs

    def add_matcher_proposals(
        self, maps: FeatureMaps, proposals: Proposals, scorer: Any
    ) -> tuple[Proposals, Candidates | None]:
        """Append the proposals of the scorer's matcher, if there is one, and also return its candidates."""
        if not (matcher := scorer and scorer.matcher):
            return proposals, None
        candidates = matcher.search(maps, scorer)
        boxes, valid, _ = matcher.propose(candidates)
        return Proposals(
            torch.cat([proposals.boxes, boxes], 1), torch.cat([proposals.valid, valid], 1)
        ), candidates

    def predict_increments(
        self, maps: FeatureMaps, proposals: Proposals
    ) -> tuple[list[tuple[Tensor, Tensor]], Proposals]:
        """Predict as a head with only its first C classes would, for each C in `class_counts`.

        Returns:
            For each C, the (B, P, C, 4) boxes and (B, P, C) scores. Also the P proposals of the last C, which
            include the matcher's.
        """
        rois_depend_on_classes = (self.scorer and self.scorer.matcher) or (
            self.test_cfg.get("refine") and not self.bbox_head.reg_class_agnostic
        )
        results: list[tuple[Tensor, Tensor]] = []
        for count in self.class_counts:
            scorer = self.scorer and self.scorer.slice_classes(count)
            if rois_depend_on_classes or not results:
                extended, candidates = self.add_matcher_proposals(maps, proposals, scorer)
                boxes, outputs = self.regress_boxes(maps, extended, count)
            logits = torch.cat([outputs.logits[:, :count], outputs.logits[:, -1:]], dim=1)
            if scorer:
                sliced_outputs = outputs._replace(logits=logits)
                scores = scorer(maps, boxes[:, 0].view_as(extended.boxes), sliced_outputs, candidates)
            elif self.bbox_head.custom_cls_channels:
                scores = self.bbox_head.loss_cls.get_activation(outputs.logits)[:, :-1]
            else:
                scores = logits.softmax(1)[:, :-1]
            scores = scores.unflatten(0, extended.valid.shape) * extended.valid[..., None]
            class_boxes = boxes[:, :count].unflatten(0, extended.valid.shape).expand(*scores.shape, 4)
            results.append((class_boxes, scores))
        return results, extended
