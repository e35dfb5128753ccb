"""Figures of a run's training data and log."""

from itertools import cycle
from statistics import fmean

from PIL import Image, ImageOps

from mmfsod.analysis import plotting
from mmfsod.analysis.context import ReportContext
from mmfsod.analysis.plotting import BLUE, GREEN, ORANGE, PALETTE, FigureGrid, Plot, crop_image, shorten
from mmfsod.analysis.run_reader import NotApplicable

MAX_SHOTS, CROP_SIZE, STRIDE = 10, 96, 100


def plot_shots(context: ReportContext) -> Plot:
    """Show crops of the boxes that fine-tuning used, by class."""
    if context.run.is_base_stage:
        raise NotApplicable("Base training uses every base box, and no shots.")
    labels = context.run.training_set
    by_class = {
        name: [(record, box) for record in labels.records for box in record.boxes if box.label == name]
        for name in labels.classes
    }
    names, note = context.limit_classes([name for name in by_class if by_class[name]], 21)
    rows = -(-min(MAX_SHOTS, max(len(by_class[name]) for name in names)) // 5)
    grid = FigureGrid.for_images(len(names), 3, (3.8, 0.4 + 0.68 * rows))
    for axes, name in zip(grid.axes, names, strict=True):
        montage = Image.new("RGB", (5 * STRIDE, rows * STRIDE), "white")
        for index, (record, box) in enumerate(by_class[name][:MAX_SHOTS]):
            montage.paste(
                _pad_to_square(crop_image(record, box.xyxy)), (index % 5 * STRIDE, index // 5 * STRIDE)
            )
        axes.imshow(montage, interpolation="none")
        weight = "bold" if name in context.run.novel_classes else "normal"
        axes.set_title(f"{shorten(name, 32)} ({len(by_class[name])})", fontweight=weight, pad=3)
    return Plot(
        grid,
        f"The fine-tuning boxes: up to {MAX_SHOTS} of each class, with their number in brackets. "
        f"Tiny, truncated or near-duplicate shots are a common cause of low AP.{note}",
    )


def _pad_to_square(crop: Image.Image) -> Image.Image:
    crop.thumbnail((CROP_SIZE, CROP_SIZE))  # Padding alone would round a very thin crop to zero pixels.
    return ImageOps.pad(crop, (CROP_SIZE, CROP_SIZE), color="#eee")


def plot_losses(context: ReportContext) -> Plot:
    """Plot each logged loss against the step, for each stage."""
    stages = [stage for stage in context.run.stages if stage.log]
    if not stages:
        raise NotApplicable("The directory contains no training log.")
    names = sorted({name for stage in stages for name in stage.log[0] if name.startswith("loss_")})
    colors = dict(zip(names, cycle(PALETTE)))
    grid = FigureGrid(len(stages), size=(3.8, 3.8), margins=(0.62, 1.4, 0.3))
    for axes, stage in zip(grid.axes, stages, strict=True):
        steps = [row["step"] for row in stage.log]
        for name, color in {"loss": "black", **colors}.items():
            if name in stage.log[0]:
                label = "total" if name == "loss" else name.removeprefix("loss_")
                axes.plot(steps, [row[name] for row in stage.log], ".-", color=color, label=label, ms=2)
        plotting.set_log_scale(axes, 0.01)
        axes.set(title=stage.stage_name.capitalize(), xlabel="step", ylabel="loss")
        plotting.add_legend(axes, 3)
    return Plot(
        grid,
        "Each loss as it enters the total, averaged since the point before, on a logarithmic scale. A total "
        "that stays flat or rises suggests a wrong learning rate. Contrastive losses level off well above 0.",
    )


def plot_anchor_counts(context: ReportContext) -> Plot:
    """Plot the number of anchors per ternary label against the step (HTRPN Fig. 8)."""
    stages = [stage for stage in context.run.stages if stage.log and "anchors_potential" in stage.log[0]]
    if not stages:
        raise NotApplicable("No log contains anchor counts, which only a ternary RPN in training records.")
    grid, summary = FigureGrid(len(stages), margins=(0.62, 0.75, 0.3)), ""
    for axes, stage in zip(grid.axes, stages, strict=True):
        steps, batch = [row["step"] for row in stage.log], stage.cfg.batch.total if stage.cfg else 1
        for label, color in {"negative": BLUE, "active": ORANGE, "potential": GREEN}.items():
            counts = [row[f"anchors_{label}"] / batch for row in stage.log]
            axes.plot(steps, counts, ".-", color=color, label=label, ms=2)
        summary += f" In {stage.stage_name}, an image averages {fmean(counts):.3f} potential anchors."
        plotting.set_log_scale(axes, 0.01)
        axes.set(title=stage.stage_name.capitalize(), xlabel="step", ylabel="anchors per image")
        plotting.add_legend(axes, 3)
    return Plot(
        grid,
        "The sampled anchors by their ternary label, on a logarithmic scale. Active ones match a "
        "ground-truth box; potential ones are negatives with a high class score. Where the green line "
        f"stays at 0, the third label does nothing.{summary}",
    )
