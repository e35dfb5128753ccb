"""Equivalent to `mmfsod train`, at the path that MMDetection uses."""

import sys

from mmfsod.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
