"""Fetch VOC or COCO with the official shot lists, or import a copy that you have.

Only what the data root lacks is fetched, and an interrupted run resumes.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", choices=["voc", "coco"])
    parser.add_argument("--data-root", type=Path, default=Path("data"), metavar="DIR", help="default: data")
    parser.add_argument(
        "--years",
        type=int,
        nargs="+",
        choices=[2007, 2012],
        default=[2007, 2012],
        help="VOC's; default: both",
    )
    parser.add_argument(
        "--from",
        dest="directory",
        type=Path,
        metavar="DIR",
        help="link the data, or unpack the archives, in this directory, and download nothing",
    )


def run(args: argparse.Namespace) -> None:
    from mmfsod.data.prepare import archives, fetch_dataset, import_dataset, list_missing_archives

    source = (
        archives.get_voc_source(2012 in args.years) if args.benchmark == "voc" else archives.get_coco_source()
    )
    if args.directory:
        import_dataset(source, args.data_root, args.directory)
    else:
        fetch_dataset(source, args.data_root)
    missing = list_missing_archives(source, args.data_root)
    for archive in source.archives:
        print(f"{'missing' if archive in missing else 'ready':8}{archive.title}")
    if missing:
        print("The same command without --from fetches what is missing.")
