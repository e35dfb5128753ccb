"""Error counts and example images."""

from collections import Counter

import numpy as np
from matplotlib.axes import Axes

from mmfsod.analysis import error_analysis, plotting
from mmfsod.analysis.context import OTHER, THIS, ReportContext
from mmfsod.analysis.error_analysis import BACKGROUND, CONFUSION, LOCALIZATION, MISSED_PROPOSAL
from mmfsod.analysis.plotting import FigureGrid, Plot, draw_boxes, shorten, show_image
from mmfsod.analysis.run_reader import NotApplicable
from mmfsod.data.records import boxes_to_xyxy

COLORS = {
    error_analysis.CORRECT: "#d4d4d4",
    MISSED_PROPOSAL: plotting.PURPLE,
    LOCALIZATION: plotting.BLUE,
    CONFUSION: plotting.ORANGE,
    BACKGROUND: plotting.RED,
    error_analysis.LOW_SCORE: plotting.GREEN,
}
EXAMPLE_COUNT = 4


def plot_error_kinds(context: ReportContext) -> Plot:
    """Plot each class's distribution of error types, for detections and for ground-truth boxes."""
    (names, note), (gt_outcomes, image_count) = context.select_classes(80), context.gt_outcomes
    grid = FigureGrid(2, size=(3.8, 1.3 + 0.19 * len(names)), margins=(1.25, 0.9, 0.3))
    panels: dict[str, list] = {"Detections": context.detection_outcomes[THIS], "Ground truth": gt_outcomes}
    for axes, (title, cases) in zip(grid.axes, panels.items(), strict=True):
        _plot_stacked_bars(axes, names, Counter((case.box.label, case.error_type) for case in cases))
        plotting.label_class_rows(axes, names, context.run.novel_classes)
        axes.set_title(title)
    if not context.run.model_file.is_file():
        note += " The directory contains no model, so missed proposals count under the other types."
    return Plot(
        grid,
        "Each class keeps its N best detections, N being its number of objects. Detections, on "
        f"{context.describe_images()}: a false positive is localisation (the closest object has its class, "
        "or a duplicate), confusion (it has another class) or background (none within IoU 0.1). "
        f"Ground truth, on {context.describe_images(image_count)}: a missed object had no proposal above IoU "
        f"0.5, the wrong class, an inaccurate box, or too low a score. Counts are on the right.{note}",
    )


def _plot_stacked_bars(axes: Axes, names: list[str], counts: Counter[tuple[str, str]]) -> None:
    table = np.array([[counts[name, error_type] for name in names] for error_type in COLORS])
    percents = 100 * table / table.sum(0).clip(min=1)
    for (error_type, color), percent, end in zip(COLORS.items(), percents, percents.cumsum(0), strict=True):
        if percent.any():
            axes.barh(range(len(names)), percent, left=end - percent, color=color, label=error_type)
    for row, total in enumerate(table.sum(0)):
        axes.text(120, row, str(total), ha="right", va="center", fontsize=8)
    axes.set(xlim=(0, 120), xticks=range(0, 101, 25), xlabel="fraction (%)")
    plotting.add_legend(axes, 3)


def plot_worst_errors(context: ReportContext) -> Plot:
    """Show the largest objects without a proposal and the top-scoring false positives of each type."""
    missed = [outcome for outcome in context.gt_outcomes[0] if outcome.error_type == MISSED_PROPOSAL]
    missed.sort(key=lambda outcome: -(outcome.box.x2 - outcome.box.x1) * (outcome.box.y2 - outcome.box.y1))
    cases: list[tuple] = []
    for record, box, _ in missed[:EXAMPLE_COUNT]:
        cases.append((record, f"{MISSED_PROPOSAL}\n{shorten(box.label)}", [], [box]))
    outcomes = sorted(context.detection_outcomes[THIS], key=lambda outcome: -outcome.score)
    for error_type in (LOCALIZATION, CONFUSION, BACKGROUND):
        worst_of_image: dict[str, error_analysis.DetectionOutcome] = {}
        for outcome in outcomes:
            if outcome.error_type == error_type:
                worst_of_image.setdefault(outcome.record.name, outcome)
        for record, box, score, _, closest, iou in list(worst_of_image.values())[:EXAMPLE_COUNT]:
            detail = "" if not closest else f": is {shorten(closest.label, 12)}"
            title = f"{error_type}{f': IoU {iou:.2f}' if error_type == LOCALIZATION else detail}"
            title += f"\n{shorten(box.label)} {score:.2f}"
            cases.append((record, title, [box], [closest] if closest else []))
    if not cases:
        raise NotApplicable("There is no missed proposal, and no error among the best detections.")
    grid = FigureGrid.for_images(len(cases), EXAMPLE_COUNT)
    for axes, (record, title, detected, gt_boxes) in zip(grid.axes, cases, strict=True):
        show_image(axes, record, title, around=detected + gt_boxes)
        draw_boxes(axes, boxes_to_xyxy(gt_boxes), "white", dashed=True)
        draw_boxes(axes, boxes_to_xyxy(detected), plotting.ORANGE)
    return Plot(
        grid,
        "The largest sampled objects with no proposal, and the top-scoring false positives of each type, in "
        f"the {context.describe_images()}. Orange is the detection, with its score; dashed white is the "
        "ground truth. A background error that shows a real object points to a missing label.",
    )


def plot_found_by_one(context: ReportContext) -> Plot:
    """Show the objects that only one of two runs detected (PDC Fig. 6)."""
    if OTHER not in context.runs:
        raise NotApplicable("It needs a second run: give --against OTHER_RUN.")
    other_gt_boxes = {record.name: record.boxes for record in context.runs[OTHER].evaluation.records}
    shared = [
        record for record in context.run.evaluation.records if other_gt_boxes.get(record.name) == record.boxes
    ]
    if not shared:
        raise NotApplicable("The two runs were not scored on the same images and labels.")
    cases = []
    for record in shared:
        first, second = (
            error_analysis.find_matched_indices(
                record, context.top_by_image[title][record.name], run.evaluation.classes
            )
            for title, run in context.runs.items()
        )
        index_sets = first & second, first - second, second - first
        cases.append((record, [[record.boxes[index] for index in sorted(ids)] for ids in index_sets]))
    both, only_this, only_other = (sum(len(groups[group]) for _, groups in cases) for group in range(3))

    shown = {}
    for group in (1, 2):
        differing = [case for case in cases if case[1][group]]
        differing.sort(
            key=lambda case: -sum(box.label in context.run.novel_classes for box in case[1][group])
        )
        shown.update({record: groups for record, groups in differing[:3]})
    if not shown:
        raise NotApplicable(f"Both runs detected the same {both:,} objects.")
    grid = FigureGrid.for_images(len(shown), 3, (3.6, 3))
    for axes, (record, groups) in zip(grid.axes, shown.items(), strict=True):
        lines = [
            f"only {title}: {shorten(', '.join(box.label for box in boxes), 36)}"
            for title, boxes in zip(context.runs, groups[1:], strict=True)
            if boxes
        ]
        show_image(axes, record, "\n".join(lines))
        for boxes, color in zip(groups, (plotting.SKY, "#00d455", plotting.ORANGE), strict=True):
            draw_boxes(axes, boxes_to_xyxy(boxes), color)
    return Plot(
        grid,
        "Ground-truth boxes matched by each run's top detections (as many as a class has objects): by both "
        f"(blue), only this run (green) or only the other (orange). In {context.describe_images(len(shared))}"
        f", both detected {both:,}, only this run {only_this:,} and only the other {only_other:,}. Up to "
        "three images are shown for each run.",
    )
