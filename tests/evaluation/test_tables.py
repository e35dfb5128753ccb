import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mmfsod.data.benchmarks import load_benchmark
from mmfsod.evaluation.tables import render_text, summarize_results, write_tables

ALL_COLUMNS = [(split, shots) for split in (1, 2, 3) for shots in (1, 2, 3, 5, 10)]


def make_experiment(recipe="a", split=1, shots=1, seed=0, score=50.0, **overrides):
    return dict(recipe=recipe, split=split, shots=shots, seed=seed, nAP50=score, bAP50=score / 2, **overrides)


def make_results(experiments, benchmark="voc", **options):
    shots = "official lists" if experiments and experiments[0]["seed"] is None else "drawn by seed"
    protocol = load_benchmark(dict(benchmark=benchmark, **options)).protocol
    return dict(
        protocol=protocol | dict(shots=shots, pretraining={c["recipe"]: "DINOv2" for c in experiments}),
        cells=experiments,
    )


def get_rows(content, measure="nAP50"):
    return {row.name: row for row in summarize_results(content).tables[measure]}


def compute_scipy_estimate(values):
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    return pytest.approx(((low + high) / 2, (high - low) / 2, len(values)))


@given(st.integers(0, 10**6), st.integers(2, 6))
def test_summarize_results_intervals_and_differences_equal_scipy(seed, seeds):
    scores = np.random.default_rng(seed).uniform(0, 100, (2, 3, seeds))
    table = get_rows(
        make_results(
            [make_experiment("ab"[r], 1, k + 1, s, score) for (r, k, s), score in np.ndenumerate(scores)]
        )
    )
    assert table["b"].estimates[1, 2] == compute_scipy_estimate(scores[1, 1])
    assert table["b"].mean == compute_scipy_estimate(scores[1].mean(axis=0))
    assert table["b minus a"].estimates[1, 3] == compute_scipy_estimate(scores[1, 2] - scores[0, 2])
    assert table["b minus a"].mean == compute_scipy_estimate((scores[1] - scores[0]).mean(axis=0))


def test_summarize_results_incomplete_grid_averages_only_complete_seeds():
    experiments = [
        make_experiment(score=10),
        make_experiment(shots=10, score=70),
        make_experiment(seed=1, score=20),
        make_experiment("b", seed=1, score=23),
    ]
    table = get_rows(make_results(experiments))
    assert table["a"].mean == (40, None, 1)
    assert table["b"].mean is None
    assert table["b minus a"].estimates == {(1, 1): (3, None, 1)}
    text = render_text(make_results(experiments))
    assert "+3.0 (n=1)" in text and "incomplete" in text


def test_summarize_results_listed_and_sampled_shots_are_not_pooled():
    table = get_rows(make_results([make_experiment(seed=None, score=10), make_experiment(score=30)]))
    assert (table["a, listed shots"].mean.mean, table["a, drawn shots"].mean.mean) == (10, 30)


def test_summarize_results_published_mean_covers_measured_columns():
    full = get_rows(make_results([make_experiment(split=split, shots=shots) for split, shots in ALL_COLUMNS]))
    assert round(full["imTED-B+PDC"].mean.mean, 1) == 64.6
    assert get_rows(make_results([make_experiment(shots=10)]))["imTED-S+PDC"].mean.mean == 68.4
    assert (
        get_rows(make_results([make_experiment(shots=10), make_experiment(shots=7)]))["imTED-S+PDC"].mean
        is None
    )


@pytest.mark.parametrize(
    ("seed", "options", "difference"),
    [
        (0, {}, "official shot lists"),
        (None, dict(years=[2007]), "use VOC2007 + VOC2012"),
        (None, dict(holdout=True), "for testing"),
    ],
)
def test_render_text_different_protocol_marks_published_rows(seed, options, difference):
    text = render_text(make_results([make_experiment(seed=seed)], **options))
    assert "FSCE (published) †" in text and difference in text
    assert "†" not in render_text(make_results([make_experiment(seed=None)]))


def test_write_tables_coco_has_no_splits(tmp_path):
    content = make_results([make_experiment(split=None, shots=30, seed=None, nAP=20.0, bAP=None)], "coco")
    assert list(summarize_results(content).tables) == ["nAP", "nAP50", "bAP50"]
    assert [name for name, row in get_rows(content, "nAP").items() if row.protocol_differs] == ["MPSR"]
    write_tables(content, tmp_path)
    assert "| imTED-B+PDC (published) | 30.8 | 30.8 |" in (tmp_path / "results.md").read_text("utf-8")


def test_render_text_no_experiments_gives_only_protocol(tmp_path):
    write_tables(make_results([]), tmp_path)
    assert render_text(make_results([])).startswith("benchmark: voc")


def test_write_tables_escapes_recipe_names_and_includes_protocol(tmp_path):
    write_tables(
        make_results([make_experiment("my_r18", score=60.25), make_experiment("=A1|<b>\\x{%}\n")]), tmp_path
    )
    markdown, table, latex = (
        (tmp_path / f"results.{suffix}").read_text("utf-8") for suffix in ("md", "csv", "tex")
    )
    assert "| my_r18 | 60.2 |" in markdown and r"| =A1\|\<b\>\\x{%}  | 50.0 |" in markdown
    assert r"my\_r18 & 60.2" in latex and r"\textless{}b\textgreater{}\textbackslash{}x\{\%\}" in latex
    assert latex.isascii()
    lines = list(csv.DictReader(table.splitlines()))
    assert not any(line["recipe"].startswith("=") for line in lines)
    assert {line["mean"] for line in lines if line["kind"] == "difference"} == {"-10.25", "-5.125"}
    assert all("VOC2007 test" in text and "DINOv2" in text for text in (markdown, table, latex))
