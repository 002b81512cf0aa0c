"""Keep the files of one split. If no metadata lists the splits, infer them from the files' names."""

import posixpath
import re
from collections import Counter, defaultdict

from trainer.data.sources.folders.selection import DEFAULT_SPLIT, Selection
from trainer.spec.errors import RequestError, suggest
from trainer.spec.sources.files import find_format, partition_in
from trainer.spec.sources.where import parse_where

# These are the words that `datasets` recognizes.
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
# These name a split only at the end of a name, or among files that are clearly named after splits.
_EVERYDAY_WORDS = ("training", "dev", "val", "testing", "evaluation")
_FILLER = re.compile(r"^of$|(data)?(set|split)?$")
_ENDING = re.compile(r"\.[^./]*(\.(gz|gzip|zst|zstd))?$")
_CAMEL_CASE = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z]{2})")
_SHARD = re.compile(r"(\w+)-(\d{5})-of-(\d{5})[-.].*")
_NUMBERED = re.compile(r"\d{5}-of-\d{5}")
_SPLIT_COLUMN = "split"
_MARKDOWN = ".md"


class NoSuchSplit(RequestError):
    """The files have no split of the name that the source asks for."""


def split_named_in(path: str, *, loosely: bool = True) -> str | None:
    """Return the split of the outermost name that has one. A later name such as `test` overrides `train`.

    >>> [split_named_in(path) for path in ("en/c4-train.01.json", "dev/train.txt", "env=dev/contest.txt")]
    ['train', 'validation', None]
    >>> [split_named_in(path, loosely=False) for path in ("train/TestSet.csv", "a.dev.txt", "dev-docs.txt")]
    ['test', 'validation', None]
    """
    split = None
    for name in _ENDING.sub("", _CAMEL_CASE.sub("-", path).lower()).split("/"):
        words = [] if partition_in(name) else re.findall(r"[^-._ 0-9]+", name)
        words = list(filter(None, (_FILLER.sub("", word) for word in words)))
        for word in filter(_SPLIT_OF_WORD.__contains__, words):
            is_first = split is None and (loosely or word not in _EVERYDAY_WORDS)
            if is_first or (word == words[-1] and split in (None, DEFAULT_SPLIT)):
                split = _SPLIT_OF_WORD[word]
    return split


def keep_one(selection: Selection) -> None:
    source = selection.source
    if source.config and not selection.has_configs:
        raise RequestError(
            f"{source.label} has no card that lists configs, so `config: {source.config}` chooses nothing.",
            hint="Remove it, and name that configuration's own folder.",
        )
    for find in (_by_partition, _by_shard_name, _by_word_in_shard_name, _by_name):
        selection.splits |= find(selection, [path for path in selection.kept if path not in selection.splits])
    _leave_out_strays(selection)
    # Any other file of no split is for training.
    splits = {path: selection.splits.get(path, DEFAULT_SPLIT) for path in selection.kept}
    present = {*splits.values()}
    requested = source.split if source.split in present else _SPLIT_OF_WORD.get(source.split)
    if splits and requested not in present and not _takes_the_only_split(selection, present):
        raise NoSuchSplit(
            f"{source.label} has no split '{source.split}'.",
            hint=f"{suggest(source.split, present, 'splits')} The source's `split` chooses one.",
        )
    for path, split in splits.items():
        if split != requested and len(present) > 1:
            selection.leave_out([path], f"the split {split}")
    selection.remarks += filter(None, [_missing_shards_remark(selection)])


def _takes_the_only_split(selection: Selection, present: set[str]) -> bool:
    """Test data is trained on only if the source's own path names it, as `data/test` and `test-*.csv` do."""
    if len(present) > 1 or selection.source.split != DEFAULT_SPLIT:
        return False
    if selection.is_held_out or split_named_in(f"{min(present)}/") in (None, DEFAULT_SPLIT):
        return True
    parts = selection.pattern.rstrip("/").split("/")
    is_glob = any(sign in selection.pattern for sign in "*?")
    named = parts[-2:] if is_glob else parts[-1:]
    return not (is_glob or selection.is_folder) or any(
        split_named_in(re.sub(r"[*?=]", "-", name) + "/") not in (None, DEFAULT_SPLIT) for name in named
    )


def _by_partition(selection: Selection, paths: list[str]) -> dict[str, str]:
    where = selection.source.where
    if where and (_SPLIT_COLUMN,) in parse_where(where).fields:
        return {}  # The filter chooses the split.
    partitions = {path: dict(filter(None, map(partition_in, path.split("/")[:-1]))) for path in paths}
    splits = {path: values[_SPLIT_COLUMN] for path, values in partitions.items() if _SPLIT_COLUMN in values}
    return splits if any(split.lower() in _SPLIT_OF_WORD for split in splits.values()) else {}


def _by_shard_name(selection: Selection, paths: list[str]) -> dict[str, str]:
    """`push_to_hub` writes `SPLIT-00000-of-00008`, but other programs put any word there."""
    splits = {path: shard[1] for path in paths if (shard := _SHARD.fullmatch(posixpath.basename(path)))}
    kinds = {_SPLIT_OF_WORD.get(split.partition("_")[0]) for split in splits.values()}
    return splits if len(kinds - {None}) > 1 else {}


def _by_word_in_shard_name(selection: Selection, paths: list[str]) -> dict[str, str]:
    """Match names such as C4's `c4-train.00000-of-01024` and TFDS's `c4-train.tfrecord-00000-of-01024`."""
    numbered = [path for path in paths if _NUMBERED.search(posixpath.basename(path))]
    splits = {path: split for path in numbered if (split := split_named_in(posixpath.basename(path)))}
    return splits if len({*splits.values()}) > 1 else {}


def _by_name(selection: Selection, paths: list[str]) -> dict[str, str]:
    names = {path: selection.name_of(path) for path in paths}
    loose = {path: split_named_in(name) for path, name in names.items()}
    is_asked, has_train = selection.source.split != DEFAULT_SPLIT, DEFAULT_SPLIT in loose.values()
    if selection.is_held_out and not (is_asked or has_train):
        return {}  # Nothing here is for training, so there is nothing to keep apart.
    loosely = has_train or all(loose.values())
    splits = {path: split for path in paths if (split := split_named_in(names[path], loosely=loosely))}
    if is_asked and not splits and (split := split_named_in(f"{posixpath.basename(selection.base)}/")):
        return dict.fromkeys(paths, split)
    return splits


def _leave_out_strays(selection: Selection) -> None:
    """Leave out files such as `notes.md` and `all.jsonl`, which lie beside splits and belong to none."""
    named: dict[str, list[str]] = defaultdict(list)  # by the folder that holds the split
    unnamed: dict[str, list[str]] = defaultdict(list)  # by every folder above them
    for path in selection.kept:
        parts = selection.name_of(path).split("/")
        if split := selection.splits.get(path):
            shown = (depth for depth, name in enumerate(parts[:-1]) if split_named_in(f"{name}/") == split)
            named["/".join(parts[: next(shown, -1)])].append(path)
        else:
            for depth in range(len(parts)):
                unnamed["/".join(parts[:depth])].append(path)
    for folder in sorted(named.keys() & unnamed.keys()):
        splits, strays = {selection.splits[path] for path in named[folder]}, unnamed[folder]
        kinds, other_kinds = Counter(map(_kind_of, named[folder])), Counter(map(_kind_of, strays))
        # A `training.md` and a `testing.md` among many other pages do not make those pages strays.
        if len(splits) == 1 or kinds.total() <= sum(other_kinds[kind] for kind in kinds):
            beside = (path for path in strays if posixpath.dirname(selection.name_of(path)) == folder)
            strays = [path for path in beside if _kind_of(path) == _MARKDOWN and _MARKDOWN not in kinds]
        if DEFAULT_SPLIT in splits:
            selection.leave_out(strays, "in no split")


def _kind_of(path: str) -> str | None:
    return _MARKDOWN if path.lower().endswith(_MARKDOWN) else find_format(path)


def _missing_shards_remark(selection: Selection) -> str | None:
    numbers = defaultdict(set)
    for path in selection.kept if selection.is_folder else ():
        if shard := _SHARD.fullmatch(posixpath.basename(path)):
            numbers[posixpath.dirname(path), shard[1], int(shard[3])].add(shard[2])
    for (_, name, count), present in numbers.items():
        if len(present) < count:
            return f"only {len(present):,} of the {count:,} shards of '{name}' are there."
    return None
