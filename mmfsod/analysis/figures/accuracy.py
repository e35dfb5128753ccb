"""AP and precision-recall curves."""

from itertools import cycle, product

import numpy as np
from matplotlib import colormaps

from mmfsod.analysis import plotting
from mmfsod.analysis.context import OTHER, ReportContext
from mmfsod.analysis.plotting import BLUE, GREEN, ORANGE, RED, FigureGrid, Plot, shorten
from mmfsod.analysis.run_reader import NotApplicable
from mmfsod.analysis.statistics import subsample
from mmfsod.evaluation.matching import compute_precision_recall_curves
from mmfsod.evaluation.tables import format_row_title, summarize_results

NOVEL_NOTE = " Novel classes are orange and in bold."


def plot_ap_against_shots(context: ReportContext) -> Plot:
    """Plot a benchmark's AP against the shot count K, with the published results."""
    if not context.results:
        raise NotApplicable("It needs a benchmark directory.")
    summary = summarize_results(context.results)
    splits = list(dict.fromkeys(split for split, _ in summary.columns))
    tables = {
        key: [row for row in rows if row.row_type != "difference"] for key, rows in summary.tables.items()
    }
    legend = 0.17 * max(map(len, tables.values()))
    tile_count, columns = len(tables) * len(splits), max(2, len(splits))
    grid = FigureGrid(tile_count, columns, (3.8, 3 + legend), (0.62, 0.6 + legend, 0.3))
    for axes, (metric, split) in zip(grid.axes, product(tables, splits), strict=True):
        measured_colors = cycle([BLUE, RED, GREEN, "black"])
        published_colors = cycle(map(colormaps["Set2"], range(8)))
        for row in tables[metric]:
            estimates = {
                k: row.estimates[split, k] for k in sorted(k for key, k in row.estimates if key == split)
            }
            shots, means = list(estimates), [estimate.mean for estimate in estimates.values()]
            margins = [
                np.nan if estimate.margin is None else estimate.margin for estimate in estimates.values()
            ]
            label = (
                f" {shorten(format_row_title(row), 48)}"  # The space keeps a name such as _a in the legend.
            )
            if row.row_type == "published":
                axes.plot(
                    shots, means, "--s", color=next(published_colors), linewidth=1, markersize=3, label=label
                )
            else:
                color = next(measured_colors)
                axes.plot(shots, means, "-o", color=color, zorder=3, label=label)
                axes.errorbar(shots, means, margins, fmt="none", ecolor=color, capsize=3)
        axes.set(title=f"Split {split}" if split else metric, xlabel="shots per class (K)", ylabel=metric)
        axes.set_xticks(sorted({k for _, k in summary.columns}))
        plotting.add_legend(axes, 1)
    return Plot(
        grid,
        "Solid lines are measured here, with 95% intervals where there are several shot seeds; any dashed "
        f"lines are published. {' '.join(summary.notes)} Protocol: {'; '.join(summary.protocol)}.",
    )


def plot_ap_per_class(context: ReportContext) -> Plot:
    """Plot the AP50 of each class as bars."""
    (names, note), novel = context.select_classes(80), context.run.novel_classes
    grid = FigureGrid(1, size=(3.8, 0.75 + 0.19 * len(names)), margins=(1.25, 0.5, 0.1))
    (axes,) = grid.axes
    per_class = context.run.evaluation.metrics["per_class"]
    values = [per_class[name]["AP50"] for name in names]
    axes.barh(range(len(names)), values, color=[ORANGE if name in novel else BLUE for name in names])
    for row, value in enumerate(values):
        axes.text(118, row, f"{value:.1f}", ha="right", va="center", fontsize=8)
    if other := context.comparable_runs.get(OTHER):
        other_values = [other.evaluation.metrics["per_class"].get(name, {}).get("AP50") for name in names]
        axes.plot(np.array(other_values, float), range(len(names)), "|", color="black", markersize=10, mew=2)
        note += " Black ticks are the other run."
    plotting.label_class_rows(axes, names, novel)
    axes.set(xlim=(0, 118), xticks=range(0, 101, 25), xlabel="AP50")
    return Plot(
        grid,
        f"AP at IoU 0.5 on {context.describe_images()}; 100 is perfect.{NOVEL_NOTE if novel else ''}{note}",
    )


def plot_precision_recall(context: ReportContext) -> Plot:
    """Plot the precision-recall curve of each class."""
    (names, note), novel = context.select_classes(20), context.run.novel_classes
    runs = context.comparable_runs
    curves = {title: compute_precision_recall_curves(*run.evaluation[:3]) for title, run in runs.items()}
    grid = FigureGrid(len(names), 5, (1.9, 1.75), (0.5, 0.42, 0.26))
    for axes, name in zip(grid.axes, names, strict=True):
        for title, by_class in curves.items():
            if name in by_class:
                points = subsample(np.stack([by_class[name].recall, by_class[name].precision], 1), 4000)
                color = "black" if title == OTHER else ORANGE if name in novel else BLUE
                axes.plot(*points.T, color=color, linewidth=0.7 if title == OTHER else 1.5)
        axes.set(xlim=(0, 1.02), ylim=(0, 1.03), xticks=[0, 1], yticks=[0, 1])
        axes.set_xlabel("recall", labelpad=-6)
        axes.set_ylabel("precision", labelpad=-2)
        axes.set_title(shorten(name), fontweight="bold" if name in novel else "normal")
    return Plot(
        grid,
        f"Detections of the {context.describe_images()}, by descending score. An early drop means "
        "confident false positives; a curve that ends before recall 1 means objects with no "
        f"detection.{NOVEL_NOTE if novel else ''}"
        f"{' Thin black curves are the other run.' if OTHER in curves else ''}{note}",
    )
