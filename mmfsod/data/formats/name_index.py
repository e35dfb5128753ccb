"""An index of files by stem, whose lookup time is independent of the number of files that share a stem."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from mmfsod.data.formats.layout import DirectoryKey, make_directory_key

MAX_SCANNED_FILES = 16


def select_top_ranked(ranks: Mapping[Path, tuple[int, ...]]) -> list[Path]:
    """Return the paths that tie for the highest rank."""
    max_rank = max(ranks.values(), default=None)
    return [path for path, rank in ranks.items() if rank == max_rank]


class NameIndex:
    """Files by stem. `directory_keys` holds each file's normalized directory names below `root`."""

    def __init__(self, root: Path, stems: dict[Path, str]) -> None:
        self.directory_keys = {path: make_directory_key(path.parts[len(root.parts) : -1]) for path in stems}
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_key: dict[tuple[str, DirectoryKey], list[Path]] = defaultdict(list)
        self._by_directory: dict[tuple[str, str], list[Path]] = defaultdict(list)
        for path, stem in stems.items():
            self._by_stem[stem].append(path)
        for stem, paths in self._by_stem.items():
            for path in paths if len(paths) > MAX_SCANNED_FILES else ():
                self._by_key[stem, self.directory_keys[path]].append(path)
                for name in set(self.directory_keys[path]):
                    self._by_directory[stem, name].append(path)

    def find(self, stem: str, context: DirectoryKey = ()) -> list[Path]:
        """Return the candidates for `stem`, narrowed to those whose directories best match `context`."""
        paths = self._by_stem.get(stem, [])
        if len(paths) > MAX_SCANNED_FILES:
            return self._find_nearest(stem, context) or paths
        return [path for path in paths if self.directory_keys[path][-1:] == context[-1:] != ()] or paths

    def has_key_within(self, names: frozenset[str]) -> bool:
        """Return whether some file has no directory name outside `names`."""
        index = self._keys_by_rarest_name
        return None in index or any(names.issuperset(p) for name in names for p in index.get(name, ()))

    def _find_nearest(self, stem: str, context: DirectoryKey) -> list[Path]:
        """Return a superset of the files that share the most directory names with `context`."""
        names = {name for name in context if (stem, name) in self._by_directory}
        for start in range(len(context) + 1):
            if names.issubset(context[start:]) and (exact := self._by_key.get((stem, context[start:]))):
                return exact
        shared_counts = dict.fromkeys(self._by_key.get((stem, ()), ()), 0)
        rarest_first = sorted(names, key=lambda name: (len(self._by_directory[stem, name]), name))
        for index, name in enumerate(rarest_first, 1):
            shared_counts |= {
                p: len(names.intersection(self.directory_keys[p])) for p in self._by_directory[stem, name]
            }
            if max(shared_counts.values()) > len(names) - index:  # no remaining file can share as many
                break
        return list(shared_counts)

    @cached_property
    def _keys_by_rarest_name(self) -> dict[str | None, list[DirectoryKey]]:
        directory_keys = set(self.directory_keys.values())
        counts = Counter(name for names in directory_keys for name in names)
        index = defaultdict(list)
        for names in directory_keys:
            index[min(names, key=counts.__getitem__, default=None)].append(names)
        return dict(index)
