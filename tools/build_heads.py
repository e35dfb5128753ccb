"""Rebuild the heads that `mmfsod fit` starts from. Rerun it to resume after an interruption.

python tools/build_heads.py --data-root data
"""

import argparse
import logging
from pathlib import Path

from mmfsod import keep_freed_memory
from mmfsod.config.loader import load_config
from mmfsod.data.benchmarks import load_benchmark
from mmfsod.engine.train import train
from mmfsod.models.backbones.weights import read_weights
from mmfsod.storage.model_file import read_model_info, save_model
from mmfsod.workflows.fit.run import SHIPPED_HEADS


def main() -> None:
    keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", default="data")
    parser.add_argument("--work-dir", type=Path)
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")

    cfg = load_config("proto_dinov2-s_custom_base", {"data.root": args.data_root, "work_dir": args.work_dir})
    model_path = train(cfg, load_benchmark(cfg.data), resume=True)
    # Half precision halves the package size; the rounding error is smaller than fine-tuning's updates.
    half_weights = {name: tensor.half() for name, tensor in read_weights(model_path).items()}
    save_model(SHIPPED_HEADS, half_weights, read_model_info(model_path))
    print(f"Wrote {SHIPPED_HEADS}")


if __name__ == "__main__":
    main()
