"""Equivalent to `mmfsod test`, at the path that MMDetection uses."""

import sys

from mmfsod.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
