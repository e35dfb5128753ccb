"""Format timing results as JSON rows and Markdown tables."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np

from speed_jobs.timing import Timing

Row = dict[str, Any]
VARIANT_NAMES = ("baseline", "baseline_amp", "ours")


def make_row(case: str, timings: Mapping[str, Timing], **fields: Any) -> Row:
    """Build a JSON row. Times are medians over the rounds, and `spread` is the range divided by the
    median.
    """
    return {
        "case": case,
        **{f"{name}_s": median(timings[name].seconds) if name in timings else None for name in VARIANT_NAMES},
        "spread": {name: float(np.ptp(t.seconds)) / median(t.seconds) for name, t in timings.items()},
        "peak_memory_mb": {name: round(timing.peak_mb) for name, timing in timings.items()},
        "rounds": len(timings["ours"].seconds),
        "schedule_steps": None,
        "extrapolated": False,
        **fields,
    }


def format_markdown(rows: Sequence[Row]) -> str:
    """Format one table of the comparisons with stock MMDetection and one of the rows with a `reference`."""
    stock_rows = [
        {
            "job": row["job"],
            "case": row["case"],
            "seconds for": row["unit"] + (", extrapolated" if row["extrapolated"] else ""),
            "stock": _format_seconds(row["baseline_s"]),
            "stock, AMP": _format_seconds(row["baseline_amp_s"]),
            "ours": _format_seconds(row["ours_s"]),
            "speed-up": _format_speedup(row["baseline_s"], row["ours_s"]),
            "over AMP": _format_speedup(row["baseline_amp_s"], row["ours_s"]),
            "spread": f"{max(row['spread'].values()):.0%}",
            "peak MB, stock / ours": "{baseline} / {ours}".format(**row["peak_memory_mb"]),
        }
        for row in rows
        if "reference" not in row
    ]
    reference_rows = [
        {
            "job": row["job"],
            "case": row["case"],
            "seconds for": row["unit"],
            "reference": row["reference"],
            "its time": _format_seconds(row["baseline_s"]),
            "ours": _format_seconds(row["ours_s"]),
            "ours / reference": f"{row['ours_s'] / row['baseline_s']:.2f}",
            "spread": f"{max(row['spread'].values()):.0%}",
        }
        for row in rows
        if "reference" in row
    ]
    header = "{hardware}, torch {torch}, {precision}, {weights} weights, {rounds} rounds.".format(**rows[0])
    return "\n\n".join([header, *(_format_table(table) for table in (stock_rows, reference_rows) if table)])


def _format_table(lines: Sequence[Mapping[str, str]]) -> str:
    rows = [list(lines[0]), ["---"] * len(lines[0]), *(list(line.values()) for line in lines)]
    return "\n".join(f"| {' | '.join(line)} |" for line in rows)


def _format_seconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{float(f'{seconds:.3g}'):,g}"


def _format_speedup(baseline_seconds: float | None, seconds: float) -> str:
    return "-" if baseline_seconds is None else f"{baseline_seconds / seconds:.1f}x"
