"""Assemble the report: the list of figures, their order and the summary."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib import style

from mmfsod.analysis.context import OTHER, ReportContext
from mmfsod.analysis.figures import accuracy, anchors, errors, potential, proposals, training
from mmfsod.analysis.html import render_figure, render_page
from mmfsod.analysis.plotting import STYLE, Plot
from mmfsod.analysis.run_reader import NotApplicable, Run
from mmfsod.errors import UserError
from mmfsod.evaluation.metrics import METRIC_TITLES
from mmfsod.files import atomic_path, read_json, write_text
from mmfsod.ownership import validate_replaceable
from mmfsod.staging import stage_outputs
from mmfsod.storage.filenames import FIGURE_DIRECTORY, REPORT_FILE, RESULTS_FILE
from mmfsod.storage.results import warn_if_modified

# A figure's PDF is named after its function, without the `plot_` prefix.
SECTIONS: dict[str, dict[str, Callable[[ReportContext], Plot]]] = {
    "Accuracy": {
        "AP against K": accuracy.plot_ap_against_shots,
        "AP of each class": accuracy.plot_ap_per_class,
        "Precision and recall of each class": accuracy.plot_precision_recall,
    },
    "Errors": {
        "Error types": errors.plot_error_kinds,
        "The worst errors": errors.plot_worst_errors,
        "Objects that only one run detected (PDC Fig. 6)": errors.plot_found_by_one,
    },
    "Training": {"The shots": training.plot_shots, "Losses": training.plot_losses},
    "The RPN (HTRPN)": {
        "Grad-CAM of the RPN (Fig. 2)": anchors.plot_grad_cam,
        "Negative anchors on each level (Fig. 3)": anchors.plot_negatives_per_level,
        "Negative anchors on an image (Fig. 4)": anchors.plot_negatives_on_image,
        "Active, negative and potential anchors (Fig. 8)": training.plot_anchor_counts,
        "Potential objects": potential.plot_potential_objects,
        "Precision and recall of potential objects": potential.plot_potential_precision_recall,
    },
    "Proposals and RoIs (PDC)": {
        "Proposal offsets (Fig. 1)": proposals.plot_proposal_offsets,
        "IoU and classification of the detections (Fig. 3, 4)": proposals.plot_iou_and_classification,
        "t-SNE of RoI features (Fig. 5)": proposals.plot_roi_features,
    },
}
logger = logging.getLogger(__name__)


def write_report(directory: Path, against: Path | None = None, data_root: Path | None = None) -> Path:
    """Write report.html and one PDF per figure.

    Args:
        directory: The output directory of a run, an evaluation or a benchmark. The report is written there.
        against: A second such directory to compare with.
        data_root: The location of the data, if it has moved since training.

    Returns:
        The path of report.html.
    """
    run, results = _open_run(directory, data_root)
    context = ReportContext(run, _open_run(against, data_root)[0] if against else None, results)
    with stage_outputs(directory, [REPORT_FILE]) as staging_directory:
        _render_report(context, directory, staging_directory)
    return directory / REPORT_FILE


def _render_report(context: ReportContext, directory: Path, staging_directory: Path) -> None:
    sections: dict[str, list[str]] = {name: [] for name in SECTIONS}
    omitted = {}
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        for section, figures in SECTIONS.items():
            logger.info("Report: %s", section)
            for title, plot_function in figures.items():
                pdf = f"{FIGURE_DIRECTORY}/{plot_function.__name__.removeprefix('plot_')}.pdf"
                try:
                    plot = plot_function(context)
                except NotApplicable as reason:
                    omitted[title] = str(reason)
                    continue
                validate_replaceable(directory, [pdf])
                sections[section].append(render_figure(title, plot, pdf))
                with atomic_path(staging_directory / pdf, durable=False) as temporary_path:
                    plot.grid.figure.savefig(temporary_path)
    title = f"mmfsod report: {directory.resolve().name}"
    page = render_page(title, _build_summary(context, directory), sections, omitted)
    write_text(staging_directory / REPORT_FILE, page)


def _open_run(directory: Path, data_root: Path | None) -> tuple[Run, dict[str, Any] | None]:
    """Open a run. For a benchmark, open the first experiment with the largest K, regardless of its AP."""
    if not (directory / RESULTS_FILE).is_file():
        return Run.open(directory, data_root), None
    warn_if_modified(directory / RESULTS_FILE)
    results = read_json(directory / RESULTS_FILE)
    if not isinstance(results, dict) or not results.get("cells"):
        raise UserError(f"{directory / RESULTS_FILE} contains no benchmark results. Pass another directory.")
    experiment = max(results["cells"], key=lambda entry: entry["shots"])
    return Run.open((directory / experiment["predictions"]).parent, data_root), results


def _build_summary(context: ReportContext, directory: Path) -> dict[str, str]:
    run, summary = context.run, {}
    if context.results:
        summary["Experiment"] = (
            f"{run.model_file.parent.relative_to(directory)}, in all figures but the first"
        )
    if run.cfg:
        summary["Recipe"] = f"{run.cfg.recipe}, {run.stage_name}"
    if other := context.runs.get(OTHER):
        summary["Other run"] = other.model_file.parent.resolve().name
    if run.novel_classes:
        summary["Novel classes"] = ", ".join(run.novel_classes)
    try:
        metrics = run.evaluation.metrics
    except NotApplicable:
        return summary
    names = ("nAP50", "bAP50", "AP50", "nAP", "bAP", "AP") if run.novel_classes else ("AP50", "AP")
    summary["Result"] = ", ".join(
        f"{key} {metrics[key]:.1f}" for key in names if metrics.get(key) is not None
    )
    summary["Measured as"] = f"{METRIC_TITLES[metrics['metric']]}, on {context.describe_images()}"
    protocol = metrics.get("protocol", {})
    titles = {"train": "Trained on", "test": "Tested on", "shots": "Shots", "pretraining": "Pretraining"}
    return summary | {title: str(protocol[key]) for key, title in titles.items() if protocol.get(key)}
