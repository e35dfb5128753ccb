"""The ablation of docs/proto.md: each component's effect on proto_dinov2-s_voc, on split 1's held-out set.

    python tools/ablate_proto.py --data-root data --out work_dirs/ablation

It writes a config for each variant, runs them as one benchmark, and prints the paired differences.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from mmfsod.cli import main as run_cli
from mmfsod.config.loader import load_config
from mmfsod.evaluation.tables import format_estimate, summarize_results
from mmfsod.files import read_json, write_text
from mmfsod.storage.filenames import RESULTS_FILE

RECIPE, BASE_STEPS = "proto_dinov2-s_voc", 1500
GRID = "--years 2007 --splits 1 --shots 1 5 10 --seeds 100 101 102 103 104 --cfg-options data.holdout=True"
SCORER = "model.roi_head.scorer"


class Variant(NamedTuple):
    """Config overrides relative to the variant `parent`, for both stages or for fine-tuning only."""

    parent: str | None
    both: dict[str, Any] = {}
    finetune: dict[str, Any] = {}
    # Extra source lines of the fine-tuning config, for settings that depend on K.
    lines: tuple[str, ...] = ()


CONTRAST = dict(type="ContrastiveHead")
PER_OBJECT = [f"model.train_cfg.{stage}.sampler.per_object" for stage in ("rpn", "rcnn")]
TEST_CFG = load_config(RECIPE).model["test_cfg"]
# A smaller detector than the recipe's: the reference for the papers' modules and the scorer's components.
REFERENCE = Variant(
    None,
    both={
        SCORER: dict(type="PrototypeScorer", outline_weight=0, bank=dict(size=2048)),
        "model.neck.neighbours": [1, 2, 4],
        **dict.fromkeys(PER_OBJECT, True),
    },
    lines=(
        "optim_wrapper = dict(optimizer=dict(lr=2.5e-4))",
        "schedule = dict(steps=dict(_delete_=True, by_shots={1: 50, 5: 120, 10: 160}))",
    ),
)
VARIANTS = {
    "recipe": Variant(None),
    "no-matcher": Variant(
        "recipe", finetune={f"{SCORER}.matcher": None, "inherit.reset": ["roi_head.scorer.matcher"]}
    ),
    "mirror": Variant("recipe", finetune={"model.test_cfg": dict(TEST_CFG, mirror=True)}),
    "reference": REFERENCE,
    "hierarchical": Variant("reference", {"model.train_cfg.rpn.sampler.type": "HierarchicalSampler"}),
    "ternary": Variant(
        "hierarchical", {"model.rpn_head.potential_thr": 0.75, "model.rpn_head.potential_on": "logit"}
    ),
    "objectness-contrast": Variant(
        "ternary", {"model.rpn_head.contrast": dict(CONTRAST, min_iou=0.3, loss_weight=0.5)}
    ),
    "pdc-sampling": Variant("reference", finetune={"model.roi_head.sampling.per_box": 16}),
    "pdc-contrast": Variant("pdc-sampling", finetune={"model.roi_head.sampled_contrast": CONTRAST}),
    "no-scorer": Variant("reference", finetune={SCORER: None, "inherit.reset": ["roi_head.scorer"]}),
    "no-whitening": Variant("reference", {f"{SCORER}.whitening_power": 0}),
    "no-bank": Variant("reference", finetune={f"{SCORER}.bank.weight": 0}),
    "no-classifier": Variant("reference", finetune={f"{SCORER}.classifier_weight": 0}),
    "no-iou": Variant("reference", finetune={f"{SCORER}.iou_weight": 0}),
    "no-part-penalty": Variant("reference", finetune={"model.test_cfg.rcnn.part_penalty": 0}),
    "half-sharpness": Variant("reference", finetune={f"{SCORER}.sharpness": 10}),
    "no-neighbours": Variant("reference", {"model.neck.neighbours": []}),
    "no-per-object": Variant("reference", dict.fromkeys(PER_OBJECT, False)),
}


def write_configs(name: str, directory: Path) -> Path:
    """Write the base and fine-tuning configs of variant `name`, and return the path of the latter.

    A variant with no overrides for base training reuses its parent's base model.
    """
    lineage = [name]
    while parent := VARIANTS[lineage[0]].parent:
        lineage.insert(0, parent)
    both: dict[str, Any] = {}
    finetune: dict[str, Any] = {}
    for key in lineage:
        both, finetune = both | VARIANTS[key].both, finetune | VARIANTS[key].finetune
    base = next(f"{key}_base.py" for key in reversed(lineage) if VARIANTS[key].both or key == lineage[0])
    stages = {
        base: load_config(f"{RECIPE}_base", both | {"schedule.steps": BASE_STEPS}),
        f"{name}.py": load_config(RECIPE, both | finetune | {"base_recipe": base}),
    }
    for file, cfg in stages.items():
        lines = [f"_base_ = 'mmfsod::{cfg.recipe}'", f"base_recipe = {cfg.base_recipe!r}"]
        lines += [f"{key} = {dict(cfg.to_dict()[key], _delete_=True)!r}" for key in ("model", "inherit")]
        if cfg.stage == "base":
            lines.append(f"schedule = dict(steps={BASE_STEPS})")
        else:
            lines += VARIANTS[lineage[0]].lines
        write_text(directory / file, "\n".join(lines) + "\n")
    return directory / f"{name}.py"


def format_table(results: dict[str, Any]) -> str:
    """Format each variant's paired difference from its parent as Markdown, where both have results."""
    lines = ["| Variant | Against | 1 shot | 5 shots | 10 shots | nAP50 | bAP50 |", "|---|---|" + "--:|" * 5]
    for name, variant in VARIANTS.items():
        pair = [run for key in (variant.parent, name) for run in results["cells"] if run["recipe"] == key]
        if {run["recipe"] for run in pair} == {name, variant.parent or name}:
            summary = summarize_results({**results, "cells": pair})
            novel, base = (
                [row for row in summary.tables[measure] if row.row_type != "published"][-1]
                for measure in ("nAP50", "bAP50")
            )
            means = *map(novel.estimates.get, summary.columns), novel.mean
            columns = [*(format_estimate(mean, novel) for mean in means), format_estimate(base.mean, base)]
            lines.append(f"| {' | '.join([name, variant.parent or '', *columns])} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-root", type=Path, default=Path("data"), metavar="DIR")
    parser.add_argument("--out", type=Path, default=Path("work_dirs/ablation"), metavar="DIR")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS), metavar="NAME")
    args = parser.parse_args()
    configs = [str(write_configs(name, args.out / "configs")) for name in args.variants]
    path_options = ["--data-root", str(args.data_root), "--out", str(args.out)]
    status = run_cli(["benchmark", *configs, *path_options, *GRID.split()])
    if not status:
        print(format_table(read_json(args.out / RESULTS_FILE)))
    return status


if __name__ == "__main__":
    raise SystemExit(main())
