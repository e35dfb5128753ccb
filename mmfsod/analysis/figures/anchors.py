"""HTRPN's figures of the RPN's attention and of its negative anchors."""

import numpy as np
from matplotlib.axes import Axes

from mmfsod.analysis.context import ReportContext
from mmfsod.analysis.plotting import (
    BLUE,
    MAGENTA,
    ORANGE,
    FigureGrid,
    Plot,
    add_legend,
    draw_boxes,
    show_image,
)
from mmfsod.analysis.probes import shuffle_records
from mmfsod.analysis.run_reader import Run
from mmfsod.data.records import Record, boxes_to_xyxy
from mmfsod.models.task_modules.samplers import HierarchicalSampler

SAMPLER_COLORS = {"random": BLUE, "hierarchical": ORANGE}
BOX_NOTE = "Solid white boxes are the ground truth; dashed ones are objects whose labels were withheld."


def get_sampler_name(stage: Run) -> str:
    """Return the key in `SAMPLERS` of the sampler that the stage trained with."""
    return "hierarchical" if isinstance(stage.probe.model.rpn_head.sampler, HierarchicalSampler) else "random"


def plot_grad_cam(context: ReportContext) -> Plot:
    """Plot the RPN's Grad-CAM at each level for two training images (HTRPN Fig. 2)."""
    stage = context.rpn_stage
    strides = stage.probe.model.layout.pyramid_strides
    records = sorted(
        shuffle_records(stage.training_set.records), key=lambda record: not stage.get_withheld_boxes(record)
    )[:2]
    grid = FigureGrid.for_images(len(records) * (len(strides) + 1), len(strides) + 1)
    tiles = iter(grid.axes)
    for record in records:
        _show_ground_truth(next(tiles), stage, record, "training image")
        for stride, (cam, (width, height)) in zip(
            strides, stage.probe.compute_grad_cams(record), strict=True
        ):
            axes = next(tiles)
            _show_ground_truth(axes, stage, record, f"stride {stride:g}")
            extent = 0, width, height, 0
            axes.imshow(cam, "inferno", vmin=0, vmax=1, alpha=0.7, extent=extent, interpolation="bilinear")
    return Plot(
        grid,
        f"Grad-CAM of the RPN's hidden layer after {stage.stage_name}, for the top 5% of each level's "
        "anchors, on random training images. Bright regions increase objectness; each map is scaled to its "
        f"peak. {BOX_NOTE} HTRPN assumes that the RPN attends to unlabelled objects too.",
    )


def plot_negatives_per_level(context: ReportContext) -> Plot:
    """Plot each sampler's mean number of negative anchors per level (HTRPN Fig. 3)."""
    stage, sample = context.rpn_stage, context.anchors
    strides = stage.probe.model.layout.pyramid_strides
    grid = FigureGrid(1, margins=(0.62, 0.75, 0.15))
    (axes,) = grid.axes
    for offset, (name, images) in zip((-0.2, 0.2), sample.by_sampler.items(), strict=True):
        counts = np.bincount(np.concatenate([image.levels for image in images]), minlength=len(strides))
        positions = np.arange(len(strides)) + offset
        bars = axes.bar(positions, counts / len(images), 0.4, color=SAMPLER_COLORS[name], label=name)
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.set_xticks(range(len(strides)), [f"{stride:g}" for stride in strides])
    axes.set(xlabel="stride of the level (pixels)", ylabel="negative anchors per image")
    add_legend(axes)
    return Plot(
        grid,
        f"Sampled negatives, averaged over {len(sample.records):,} images of {stage.stage_name}, which "
        f"used the {get_sampler_name(stage)} one. Random sampling follows the number of anchors, so it "
        "seldom selects the coarse levels, whose large anchors could cover a large unlabelled object.",
    )


def plot_negatives_on_image(context: ReportContext) -> Plot:
    """Draw each sampler's negative anchors on one image, level by level (HTRPN Fig. 4)."""
    stage, sample = context.rpn_stage, context.anchors
    strides = stage.probe.model.layout.pyramid_strides
    index = next(
        (index for index, record in enumerate(sample.records) if stage.get_withheld_boxes(record)), 0
    )
    grid = FigureGrid.for_images(2 * len(strides), len(strides))
    tiles = iter(grid.axes)
    for name, images in sample.by_sampler.items():
        for level, stride in enumerate(strides):
            axes, boxes = next(tiles), images[index].boxes[images[index].levels == level]
            draw_boxes(axes, boxes, MAGENTA, width=0.7)
            title = f"{name}\nstride {stride:g}: {len(boxes)} sampled"
            _show_ground_truth(axes, stage, sample.records[index], title)
    return Plot(
        grid,
        f"One sample of negative anchors (magenta) by each sampler, level by level. {BOX_NOTE} An unlabelled "
        "object can become a potential object only if a sampled anchor overlaps it.",
    )


def _show_ground_truth(axes: Axes, stage: Run, record: Record, title: str) -> None:
    show_image(axes, record, title)
    draw_boxes(axes, boxes_to_xyxy(record.boxes), "white", 1.1)
    draw_boxes(axes, boxes_to_xyxy(stage.get_withheld_boxes(record)), "white", 1.1, dashed=True)
