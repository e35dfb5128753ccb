"""HTRPN's potential objects, evaluated against the labels withheld from training."""

import numpy as np

from mmfsod.analysis import plotting
from mmfsod.analysis.context import ReportContext, get_potential_thr
from mmfsod.analysis.figures.anchors import SAMPLER_COLORS, get_sampler_name
from mmfsod.analysis.plotting import GRAY, ORANGE, FigureGrid, Plot, draw_boxes, shorten, show_image
from mmfsod.analysis.run_reader import NotApplicable
from mmfsod.analysis.statistics import match_potential_anchors, subsample
from mmfsod.data.records import Box, boxes_to_xyxy
from mmfsod.evaluation.matching import MIN_IOU

LOOSE_IOU = 0.3
NO_THRESHOLD = -1.0


def _require_threshold(context: ReportContext) -> float:
    threshold = get_potential_thr(context.rpn_stage)
    if threshold is None:
        raise NotApplicable("This recipe's RPN does not look for potential objects.")
    return threshold


def _get_score_name(context: ReportContext) -> str:
    return context.rpn_stage.probe.model.rpn_head.potential_on


def plot_potential_objects(context: ReportContext) -> Plot:
    """Show negative anchors whose class score exceeds `potential_thr`."""
    threshold, stage, sample = _require_threshold(context), context.rpn_stage, context.anchors
    images = sample.by_sampler[get_sampler_name(stage)]
    peaks = np.array([image.confidence.max(initial=0) for image in images])
    ranked = np.argsort(-peaks)[: (peaks > threshold).sum()]
    if not len(ranked):
        raise NotApplicable(
            f"No negative anchor sampled in {len(images):,} training images passes the threshold of "
            f"{threshold}; the highest class {_get_score_name(context)} is {peaks.max():.2f}."
        )
    shown = subsample(ranked, 10)
    grid = FigureGrid.for_images(len(shown), 5)
    for axes, index in zip(grid.axes, shown, strict=True):
        record, image, best = sample.records[index], images[index], images[index].confidence.argmax()
        on_image = image.boxes[best].clip(0, [record.width, record.height] * 2)
        anchor = Box(stage.probe.model.classes[image.labels[best]], *on_image.tolist())
        title, withheld = (
            f"{shorten(anchor.label)} {image.confidence[best]:.2f}",
            stage.get_withheld_boxes(record),
        )
        if (iou := image.overlaps[best].max(initial=0)) >= LOOSE_IOU:
            title += f"\nis {shorten(withheld[image.overlaps[best].argmax()].label, 12)}, IoU {iou:.2f}"
        show_image(axes, record, title, around=[anchor])
        draw_boxes(
            axes, boxes_to_xyxy([box for box in record.boxes if box.label == anchor.label]), "white", 1.1
        )
        draw_boxes(axes, boxes_to_xyxy(withheld), "white", 1.1, dashed=True)
        draw_boxes(axes, boxes_to_xyxy([anchor]), ORANGE)
    return Plot(
        grid,
        f"Negative anchors (orange, clipped) whose class {_get_score_name(context)} after {stage.stage_name} "
        f"exceeds {threshold}. They occur in {len(ranked):,} of {len(images):,} training images, shown by "
        "descending confidence. Solid white boxes are the ground truth of that class; an anchor inside one "
        "is a false positive. Dashed ones are withheld objects; a second line names the one it overlaps.",
    )


def plot_potential_precision_recall(context: ReportContext) -> Plot:
    """Plot the precision and recall of potential anchors against the threshold."""
    threshold, stage, sample = _require_threshold(context), context.rpn_stage, context.anchors
    samples = sample.by_sampler[get_sampler_name(stage)]
    strict, loose = (match_potential_anchors(samples, threshold, iou) for iou in (MIN_IOU, LOOSE_IOU))
    if not strict.object_count:
        raise NotApplicable("No label of the sampled training images is known to have been withheld.")
    max_score = max(1, threshold, *(image.confidence.max(initial=0) for image in samples))
    grid, thresholds = FigureGrid(2), np.linspace(0, 0.95 * max_score, 20)
    for name, images in sample.by_sampler.items():
        for iou, line in ((MIN_IOU, "-"), (LOOSE_IOU, "--")):
            sweep = [match_potential_anchors(images, value or NO_THRESHOLD, iou) for value in thresholds]
            for axes, metric in zip(grid.axes, ("precision", "recall"), strict=True):
                values = [100 * getattr(point, metric) for point in sweep]
                axes.plot(thresholds, values, line, color=SAMPLER_COLORS[name], label=f"{name}, IoU {iou}")
    labels = {"Precision": "on a withheld object (%)", "Recall": "withheld objects matched (%)"}
    for axes, (title, label) in zip(grid.axes, labels.items(), strict=True):
        axes.axvline(threshold, color=GRAY, linewidth=1, linestyle=":")
        axes.set(title=title, ylabel=label, xlim=(0, max_score))
        axes.set_xlabel(f"threshold on the class {_get_score_name(context)}")
        plotting.set_log_scale(axes, 0.1)
        axes.set_ylim(0, 120)
        plotting.add_legend(axes)
    chance = match_potential_anchors(samples, NO_THRESHOLD, MIN_IOU)
    return Plot(
        grid,
        f"Anchors sampled once in each of {len(samples):,} training images, scored by the model after "
        f"{stage.stage_name} and matched to withheld labels, which only this report uses. With the run's "
        f"{get_sampler_name(stage)} sampler and threshold (dotted), precision is {strict.matched_anchors:,} "
        f"of {strict.anchor_count:,} anchors and recall {strict.matched_objects:,} of "
        f"{strict.object_count:,} objects at IoU {MIN_IOU}; at IoU {LOOSE_IOU} the counts are "
        f"{loose.matched_anchors:,} and {loose.matched_objects:,}. A threshold of 0 selects every negative: "
        f"its precision ({chance.precision:.1%}) is chance, and its recall ({chance.recall:.1%}) the upper "
        "bound. The scale is logarithmic, and a line ends where too few anchors are left. Objects of no "
        "listed class count as wrong.",
    )
