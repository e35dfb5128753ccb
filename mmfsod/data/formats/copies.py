"""Finding images that are byte-for-byte copies of others."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cache

from mmfsod.data.records import Record
from mmfsod.files import compute_file_checksum


def find_copies(
    records: Iterable[Record], originals: Iterable[Record], key: Callable[[Record], Hashable]
) -> list[Record]:
    """Return the `records` whose file content and `key` equal those of one of `originals`.

    A file is read only if its key and size match, and at most once for each side.
    """
    paths = defaultdict(list)
    for original in originals:
        paths[key(original)].append(original.path)

    @cache
    def get_sizes(value: Hashable) -> set[int]:
        return {path.stat().st_size for path in paths[value]}

    @cache
    def get_checksums(value: Hashable) -> set[str]:
        return set(map(compute_file_checksum, paths[value]))

    return [
        record
        for record in records
        if (value := key(record)) in paths
        and record.path.stat().st_size in get_sizes(value)
        and compute_file_checksum(record.path) in get_checksums(value)
    ]
