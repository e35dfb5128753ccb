"""HTRPN's ternary objectness (sections 4.2 to 4.4, appendix A)."""

from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmfsod.errors import UserError
from mmfsod.models.config_utils import fill_config
from mmfsod.models.dense_heads.batched_rpn_head import BatchedRPNHead, Classifier, SampledAnchors
from mmfsod.models.structures import FeatureMaps

BACKGROUND, OBJECT, POTENTIAL = range(3)
RANKINGS = {
    "object": lambda scores: scores[..., OBJECT],
    "max": lambda scores: torch.maximum(scores[..., OBJECT], scores[..., POTENTIAL]),
    "sum": lambda scores: scores[..., OBJECT] + scores[..., POTENTIAL],
}


@MODELS.register_module()
class TernaryRPNHead(BatchedRPNHead):
    """An RPN that tells unlabeled objects from the background, so that it does not learn to suppress them.

    Args:
        potential_thr: A sampled negative anchor is relabeled as a potential object if the RoI head scores
            some class above this. None disables relabeling. Only `FewShotRCNN` supports a threshold.
        potential_on: "probability" thresholds the softmax, as in the paper. "logit" is the released rule: the
            largest logit exceeds the threshold and is not the background's.
        rank_by: How the logits combine into the score that ranks proposals: "object", "max" or "sum".
        topk_rank_by: Another ranking for each level's NMS candidates only, as in the released code.
        rank_probabilities: Rank by the softmax of the logits.
        contrast: The objectness contrastive head.
        loss_cls: A softmax loss over the three labels, by default the cross-entropy.
        **settings: The arguments of `BatchedRPNHead`.
    """

    def __init__(
        self,
        potential_thr: float | None = 0.75,
        potential_on: str = "probability",
        rank_by: str = "object",
        topk_rank_by: str | None = None,
        rank_probabilities: bool = False,
        contrast: dict[str, Any] | None = None,
        loss_cls: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        for name, value, choices in (
            ("potential_on", potential_on, ("probability", "logit")),
            ("rank_by", rank_by, RANKINGS),
            ("topk_rank_by", topk_rank_by or rank_by, RANKINGS),
        ):
            if value not in choices:
                raise UserError(f"{name} is {value!r}; choose one of {', '.join(choices)}.")
        loss_cls = loss_cls or dict(type="CrossEntropyLoss")
        super().__init__(loss_cls=loss_cls, **settings)
        if getattr(self.loss_cls, "use_sigmoid", False) or getattr(
            self.loss_cls, "custom_cls_channels", False
        ):
            raise UserError(
                f"model.rpn_head.loss_cls is {dict(loss_cls)}, but TernaryRPNHead needs a softmax over three "
                "labels. Use CrossEntropyLoss with use_sigmoid=False."
            )
        self.potential_thr, self.potential_on = potential_thr, potential_on
        self.rank_by, self.topk_rank_by, self.rank_probabilities = rank_by, topk_rank_by, rank_probabilities
        # A location's anchors share features but not labels, so the head also gets the base anchor's index.
        channels = self.feat_channels + self.num_base_priors
        self.contrast = contrast and MODELS.build(
            fill_config(contrast, "model.rpn_head.contrast", in_channels=channels)
        )

    def _init_layers(self) -> None:
        self.cls_out_channels = 3
        super()._init_layers()

    def objectness(self, logits: Tensor) -> Tensor:
        return self._combine_logits(logits, self.rank_by)

    def convert_to_probability(self, scores: Tensor) -> Tensor:
        return scores if self.rank_probabilities else scores.sigmoid()

    def select_topk(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if self.topk_rank_by is None:
            return super().select_topk(logits, count)
        indices = self._combine_logits(logits, self.topk_rank_by).topk(count, dim=1).indices
        return self.objectness(logits).gather(1, indices), indices

    def _combine_logits(self, logits: Tensor, ranking: str) -> Tensor:
        return RANKINGS[ranking](logits.softmax(-1) if self.rank_probabilities else logits)

    def score_potential(self, maps: FeatureMaps, rois: Tensor, classify: Classifier) -> tuple[Tensor, Tensor]:
        """For (R, 5) anchors, the (R,) scores that `potential_thr` applies to, and their classes."""
        if classify is None:
            raise UserError(
                "TernaryRPNHead needs the RoI classifier for potential_thr, and only FewShotRCNN passes it. "
                "Set model.type='FewShotRCNN', or model.rpn_head.potential_thr=None."
            )
        if self.potential_on == "probability":
            return classify(maps, rois)[:, :-1].max(1)
        logits = classify(maps, rois, return_logits=True)
        scores, labels = logits[:, :-1].max(1)
        return scores.masked_fill(scores <= logits[:, -1], -torch.inf), labels

    @torch.no_grad()
    def ternary_labels(self, anchors: SampledAnchors, maps: FeatureMaps, classify: Classifier) -> Tensor:
        """Return each sampled anchor's label: BACKGROUND, OBJECT or POTENTIAL."""
        labels = torch.where(anchors.positive, OBJECT, BACKGROUND)
        if self.potential_thr is not None:
            scores, _ = self.score_potential(maps, anchors.rois, classify)
            labels = labels.masked_fill(~anchors.positive & (scores > self.potential_thr), POTENTIAL)
        return labels

    def objectness_loss(
        self, logits: Tensor, hidden: Tensor, anchors: SampledAnchors, maps: FeatureMaps, classify: Classifier
    ) -> dict[str, Tensor]:
        """Eq. 2, with the counts of appendix B."""
        labels = self.ternary_labels(anchors, maps, classify)
        losses = {
            "loss_rpn_cls": self.loss_cls(logits, labels, anchors.label_weights),
            "anchors_active": (labels == OBJECT).sum().float(),
            "anchors_negative": (labels == BACKGROUND).sum().float(),
            "anchors_potential": (labels == POTENTIAL).sum().float(),
        }
        if self.contrast:
            shape = nn.functional.one_hot(anchors.prior_index, self.num_base_priors).to(hidden.dtype)
            features = torch.cat([hidden, shape], 1)
            losses["loss_rpn_contrast"], losses["rpn_contrast_rows"] = self.contrast(
                features, labels, anchors.iou
            )
        return losses
