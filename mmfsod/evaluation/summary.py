"""Aggregation of a benchmark's results.json into means and 95% confidence intervals over shot seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import sqrt
from statistics import fmean, stdev
from typing import Any, Literal, NamedTuple

from scipy.special import stdtrit

from mmfsod.evaluation.metrics import METRIC_TITLES
from mmfsod.evaluation.published import PUBLISHED, SOURCE, Published, diff_published_protocol

MEASURES = ("nAP", "nAP50", "bAP", "bAP50")
PROTOCOL_MARK = "†"

RowType = Literal["measured", "difference", "published"]
Column = tuple[int | None, int]  # (split, shots)
Scores = dict[Column, dict[int | None, float]]  # By column, then by seed.


class Estimate(NamedTuple):
    """A mean over seeds."""

    mean: float
    margin: float | None  # Half the 95% t-interval, or None for a single value.
    seeds: int


@dataclass(frozen=True)
class Row:
    """One table row: a recipe, a paired difference of two recipes, or a published method."""

    name: str
    row_type: RowType
    estimates: dict[Column, Estimate]  # Only the columns that have a result.
    mean: Estimate | None  # Over all columns, from the seeds that have a result in each.
    seeds: int  # The seed count of each estimate in a complete grid.
    protocol_differs: bool = False


@dataclass(frozen=True)
class Summary:
    """The tables of a benchmark, with the protocol and notes to print below them."""

    columns: list[Column]
    tables: dict[str, list[Row]]  # By measure.
    protocol: list[str]  # Lines to print below the tables.
    notes: list[str]


def compute_estimate(values: Sequence[float]) -> Estimate:
    """Return the mean of `values` with the half-width of its 95% t-interval."""
    count = len(values)
    margin = float(stdtrit(count - 1, 0.975)) * stdev(values) / sqrt(count) if count > 1 else None
    return Estimate(fmean(values), margin, count)


def summarize_results(results: Mapping[str, Any]) -> Summary:
    """Build one table per measure from the content of results.json.

    Each has a row for each recipe, its paired difference from the first recipe, and the published methods.
    """
    protocol, experiments = results["protocol"], results["cells"]
    columns = sorted({(e["split"], e["shots"]) for e in experiments}, key=lambda c: (c[0] or 0, c[1]))
    listed = [experiment for experiment in experiments if experiment["seed"] is None]
    sampled = [experiment for experiment in experiments if experiment["seed"] is not None]
    # Listed and sampled shots are different protocols, and are never pooled.
    groups = {", listed shots": listed, ", drawn shots": sampled} if listed and sampled else {"": experiments}
    differences = diff_published_protocol(protocol, bool(sampled))

    tables, quoted = {}, []
    for measure in MEASURES:
        rows = [row for tag in groups for row in _build_measured_rows(groups[tag], measure, columns, tag)]
        if not rows:
            continue
        for entry in PUBLISHED.get((protocol["benchmark"], measure), ()):
            scores: Scores = {c: {None: entry.values[c]} for c in columns if c in entry.values}
            if scores:
                row = _build_row(entry.method, "published", scores, columns, 1)
                rows.append(replace(row, protocol_differs=bool(differences or entry.caveat)))
                quoted.append(entry)
        tables[measure] = rows
    notes = _list_measured_notes(tables) + _list_published_notes(quoted, differences)
    seeds = sorted({experiment["seed"] for experiment in sampled})
    return Summary(columns, tables, _format_protocol(protocol, seeds), notes)


def _build_measured_rows(
    experiments: Sequence[Mapping[str, Any]], measure: str, columns: list[Column], tag: str
) -> list[Row]:
    by_recipe: dict[str, Scores] = {}
    for experiment in experiments:
        if (value := experiment.get(measure)) is not None:
            scores = by_recipe.setdefault(experiment["recipe"], {})
            scores.setdefault((experiment["split"], experiment["shots"]), {})[experiment["seed"]] = value
    seeds = len({experiment["seed"] for experiment in experiments})
    rows = [_build_row(name + tag, "measured", scores, columns, seeds) for name, scores in by_recipe.items()]
    recipes = list(by_recipe)
    for recipe in recipes[1:]:
        paired = _subtract_scores(by_recipe[recipe], by_recipe[recipes[0]])
        rows.append(_build_row(f"{recipe} minus {recipes[0]}{tag}", "difference", paired, columns, seeds))
    return rows


def _subtract_scores(scores: Scores, baseline: Scores) -> Scores:
    return {
        column: {seed: by_seed[seed] - baseline[column][seed] for seed in by_seed if seed in baseline[column]}
        for column, by_seed in scores.items()
        if column in baseline
    }


def _build_row(name: str, row_type: RowType, scores: Scores, columns: list[Column], seeds: int) -> Row:
    """A seed's experiments are correlated, so the overall interval is computed from one mean per seed."""
    estimates = {c: compute_estimate(list(by_seed.values())) for c, by_seed in scores.items() if by_seed}
    complete = [s for s in scores.get(columns[0], ()) if all(s in scores.get(c, ()) for c in columns)]
    means = [fmean(scores[column][seed] for column in columns) for seed in complete]
    return Row(name, row_type, estimates, compute_estimate(means) if means else None, seeds)


def _format_protocol(protocol: Mapping[str, Any], seeds: list[int]) -> list[str]:
    entries = {key: value for key, value in protocol.items() if key != "years"}  # `train` has them.
    if seeds:
        entries["shot seeds"] = seeds
    if entries.get("metric") in METRIC_TITLES:
        entries["metric"] = METRIC_TITLES[entries["metric"]]
    lines = []
    for key, value in entries.items():
        if isinstance(value, Mapping):
            lines += [f"{key} of {name}: {item}" for name, item in value.items()]
        else:
            lines.append(f"{key}: {', '.join(map(str, value)) if isinstance(value, list) else value}")
    return lines


def _list_measured_notes(tables: Mapping[str, list[Row]]) -> list[str]:
    rows = [row for table in tables.values() for row in table if row.row_type != "published"]
    notes = []
    if any(row.seeds > 1 for row in rows):
        notes.append("Each figure is a mean over shot seeds, ± half its 95% t-interval.")
    if any(row.row_type == "difference" for row in rows):
        notes.append("Differences are paired: both recipes had the same shots.")
    if any(row.mean is None or row.mean.seeds < row.seeds for row in rows):
        notes.append(
            "The grid is incomplete: - was not run, (n=2) has only two seeds, "
            "and the mean counts only the seeds that have every experiment."
        )
    return notes


def _list_published_notes(quoted: Sequence[Published], differences: Sequence[str]) -> list[str]:
    if not quoted:
        return []
    methods: dict[str, dict[str, None]] = {}
    for entry in quoted:
        methods.setdefault(entry.pretraining, {})[entry.method] = None
    pretraining = "; ".join(f"{weights} ({', '.join(names)})" for weights, names in methods.items())
    notes = [
        f"Published rows are quoted from {SOURCE}. They start from their authors' weights: {pretraining}."
    ]
    if differences:
        notes.append(f"{PROTOCOL_MARK} Another protocol: these rows use {'; '.join(differences)}.")
    caveats = dict.fromkeys(entry.caveat for entry in quoted if entry.caveat)
    return notes + [f"{PROTOCOL_MARK} {caveat}." for caveat in caveats]
