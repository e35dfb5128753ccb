"""PDC's figures: the proposal offsets, localization and classification of novel objects."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib import patheffects
from scipy.stats import norm
from sklearn.manifold import TSNE

from mmfsod.analysis import plotting
from mmfsod.analysis.context import BASE, OTHER, THIS, ReportContext
from mmfsod.analysis.error_analysis import MIN_OVERLAP_IOU, bin_by_iou
from mmfsod.analysis.plotting import BLUE, GREEN, ORANGE, PALETTE, FigureGrid, Plot, shorten
from mmfsod.analysis.probes import ProbeResult
from mmfsod.analysis.run_reader import NotApplicable
from mmfsod.analysis.statistics import MIN_SAMPLE_COUNT, compute_kernel_width, compute_mmd, estimate_null_mmd

OFFSET_NAMES = ("centre x", "centre y", "width", "height")
MIN_POINT_COUNT, POINTS_PER_CLASS = 10, 30


class Offsets(NamedTuple):
    """The proposal offsets of a group of classes."""

    values: np.ndarray  # (N, 4), image by image
    gt_count: int
    matched_count: int  # ground-truth boxes that have a proposal


def collect_offsets(results: list[ProbeResult], is_selected: Callable[[str], bool]) -> Offsets:
    """Gather the offsets of the ground-truth boxes whose class name satisfies `is_selected`."""
    values, gt_count, matched_count = [], 0, 0
    for result in results:
        mask = np.array([is_selected(box.label) for box in result.gt_boxes], bool)
        values.append(result.offsets[mask[result.gt_indices]])
        gt_count += int(mask.sum())
        matched_count += int(mask[np.unique(result.gt_indices)].sum())
    return Offsets(np.concatenate(values), gt_count, matched_count)


def _collect_series(context: ReportContext) -> dict[str, tuple[Offsets, str]]:
    """Return the offsets and color of each series, by title. The first is the reference of the MMD."""
    novel, is_base_run = context.run.novel_classes, context.run.is_base_stage
    before, after = (THIS, None) if is_base_run else (BASE, THIS)
    subject = "novel" if novel else "all classes"
    specs = {
        "base classes": (before if before in context.probe_results else THIS, False, "black"),
        f"{subject}, before": (before, bool(novel), ORANGE),
        f"{subject}, after": (after, bool(novel), BLUE),
        f"{subject}, other run": (OTHER, bool(novel), GREEN),
    }
    series = {}
    for title, (model, is_novel, color) in list(specs.items())[0 if novel else 1 :]:
        if model in context.probe_results:
            is_selected = novel.__contains__ if is_novel else lambda name: name not in novel
            series[title] = collect_offsets(list(context.probe_results[model].values()), is_selected), color
    return series


def plot_proposal_offsets(context: ReportContext) -> Plot:
    """Plot the distribution of proposal offsets before and after fine-tuning (PDC Fig. 1)."""
    all_series = _collect_series(context)
    series = {title: entry for title, entry in all_series.items() if len(entry[0].values) >= MIN_POINT_COUNT}
    if not series:
        raise NotApplicable(f"Fewer than {MIN_POINT_COUNT} proposals reach IoU 0.5 with the ground truth.")
    grid, edges = FigureGrid(4, 2, (3.8, 2.9)), np.linspace(-0.6, 0.6, 31)
    for column, axes in enumerate(grid.axes):
        for title, (offsets, color) in series.items():
            values, xs = offsets.values[:, column], np.linspace(edges[0], edges[-1], 200)
            density = np.histogram(values, edges)[0] / (len(values) * (edges[1] - edges[0]))
            axes.stairs(density, edges, color=color, alpha=0.45, linewidth=0.8)
            mean, std = values.mean(), max(values.std(), 1e-3)
            axes.plot(xs, norm.pdf(xs, mean, std), color=color, label=f"{title}: {mean:+.2f} ±{std:.2f}")
        axes.set(
            title=f"Offset in {OFFSET_NAMES[column]}",
            xlabel="fraction of the object's size",
            ylabel="density",
        )
        plotting.add_legend(axes, 2, fontsize=7)

    first = next(iter(series))
    reference = series[first][0].values
    width, lines = compute_kernel_width(reference), []
    for title, ((values, gt_count, matched_count), _) in all_series.items():
        line = f"{title.capitalize()}: {len(values):,} proposals on {matched_count:,} of {gt_count:,} objects"
        if title in series and title != first:
            chance = estimate_null_mmd(reference, len(values), width)
            line += f", MMD {compute_mmd(reference, values, width):.3f} (chance {chance:.3f})"
        lines.append(f"{line}.")
    return Plot(
        grid,
        "Offsets of the proposals above IoU 0.5 from their object, before and after fine-tuning, on "
        f"{context.describe_images(len(context.probe_results[THIS]))}: histograms and fitted Gaussians (mean "
        f"± std). PDC expects novel proposals to be shifted or wider. {' '.join(lines)} An MMD (Eq. 14, "
        f"Gaussian kernel) is a distance from “{first}”; chance is its value for an equal-sized subset.",
    )


def plot_iou_and_classification(context: ReportContext) -> Plot:
    """Plot the detections' IoU histogram and their classification precision (PDC Fig. 3, 4)."""
    novel, edges = context.run.novel_classes, np.linspace(MIN_OVERLAP_IOU, 1, 10)
    centers, grid = (edges[1:] + edges[:-1]) / 2, FigureGrid(2)
    specs = [(THIS, False, "black", ":o"), (THIS, True, ORANGE, "-o"), (OTHER, bool(novel), GREEN, "-o")]
    for run, is_novel, color, line in specs:
        outcomes = context.detection_outcomes.get(run, ())
        selected = [item for item in outcomes if item.closest and (item.closest.label in novel) == is_novel]
        if selected:
            counts, precision = bin_by_iou(selected, edges)
            group = "novel" if is_novel else "base" if novel else "all"
            label = f"{group}{', other run' if run == OTHER else ''} ({len(selected):,} boxes)"
            grid.axes[0].plot(centers, 100 * counts / len(selected), line, color=color, label=label)
            precision[counts < MIN_SAMPLE_COUNT] = np.nan
            grid.axes[1].plot(centers, 100 * precision, line, color=color, label=label)
    if not grid.axes[0].lines:
        raise NotApplicable("None of the top detections overlaps a ground-truth box.")
    grid.axes[0].set(title="IoU histogram", ylabel="fraction of the boxes (%)", ylim=(0, None))
    grid.axes[1].set(title="Classification precision", ylabel="correct class (%)", ylim=(0, 103))
    for axes in grid.axes:
        axes.set(xlabel="IoU with the closest object", xlim=(MIN_OVERLAP_IOU, 1))
        plotting.add_legend(axes)
    return Plot(
        grid,
        f"Each class's top detections (as many as it has objects) on {context.describe_images()}, grouped "
        "by the closest object. The further right a histogram's mass, the tighter the boxes. "
        "Precision is the fraction of a bin with the correct class; bins with too few boxes are blank. "
        "PDC aims to lift novel objects to the level of base ones in both.",
    )


def plot_roi_features(context: ReportContext) -> Plot:
    """Plot a t-SNE embedding of the ground-truth boxes' RoI features for each model (PDC Fig. 5)."""
    models = [title for title in (BASE, THIS, OTHER) if title in context.probe_results]
    results = context.probe_results[THIS].values()
    labels = np.array([box.label for result in results for box in result.gt_boxes], object)
    names, note = context.limit_classes(sorted(set(labels)), len(PALETTE))
    rows = [row for name in names for row in np.flatnonzero(labels == name)[:POINTS_PER_CLASS]]
    if len(rows) < MIN_POINT_COUNT:
        raise NotApplicable(f"The sampled images contain fewer than {MIN_POINT_COUNT} ground-truth boxes.")
    grid = FigureGrid(len(models), 3, (3.8, 3.8), (0.1, 0.1, 0.3))
    halo = patheffects.withStroke(linewidth=2, foreground="white")
    for axes, title in zip(grid.axes, models, strict=True):
        features = np.concatenate([result.embeddings for result in context.probe_results[title].values()])[
            rows
        ]
        perplexity = min(20, len(rows) / 4)
        tsne = TSNE(perplexity=perplexity, metric="cosine", init="random", random_state=0, max_iter=500)
        points = tsne.fit_transform(features)
        for name, color in zip(names, PALETTE, strict=False):
            subset, is_novel = points[labels[rows] == name], name in context.run.novel_classes
            marker, size, weight = ("^", 16, "bold") if is_novel else ("o", 7, "normal")
            axes.scatter(subset[:, 0], subset[:, 1], s=size, color=color, marker=marker, linewidths=0)
            (x, y), label = np.median(subset, axis=0), shorten(name)
            axes.text(x, y, label, c=0.7 * color, weight=weight, size=7, ha="center", path_effects=[halo])
        axes.set(title=title.capitalize(), xmargin=0.1, xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color="#ccc")
    return Plot(
        grid,
        f"The classifier's input for up to {POINTS_PER_CLASS} ground-truth boxes per class, from "
        f"{context.describe_images(len(results))}, embedded by t-SNE. A class in a separate cluster is "
        "easy to classify; distances between clusters mean "
        f"little.{' Novel classes are triangles, named in bold.' if context.run.novel_classes else ''}{note}",
    )
