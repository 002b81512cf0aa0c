"""Keep the files of one split. Where a folder's writer does not list the splits, their names show them."""

import posixpath
import re
from collections import defaultdict

from trainer.data.sources.folders.selection import DEFAULT_SPLIT, Selection
from trainer.spec.errors import RequestError, suggest
from trainer.spec.sources.marks import partition_in
from trainer.spec.sources.where import parse_where

# As `datasets` takes them.
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SHARD = re.compile(r"(\w+)-(\d{5})-of-(\d{5})[-.].*")
_NUMBERED = re.compile(r"\d{5}-of-\d{5}")
_SPLIT_COLUMN = "split"


def split_named_in(path: str, *, whole_names: bool = False) -> str | None:
    """By the outermost folder that names one, or else the file.

    >>> [split_named_in(path) for path in ("en/c4-train.01.json", "dev/train.txt", "env=dev/contest.txt")]
    ['train', 'validation', None]
    """
    for name in path.lower().split("/"):
        words = [] if partition_in(name) else re.findall(r"[^-._ 0-9]+", name)
        if whole_names:
            words = words[:1] if re.fullmatch(r"[a-z]+([-_ 0-9]|of)*(\..*)?", name) else []
        if split := next(filter(None, map(_SPLIT_OF_WORD.get, words)), None):
            return split
    return None


def keep_one(selection: Selection) -> None:
    source = selection.source
    if source.config and not selection.has_configs:
        raise RequestError(
            f"{source.label} has no card that lists configs, so `config: {source.config}` chooses nothing.",
            hint="Remove it, and name that configuration's own folder.",
        )
    for find in (_by_partition, _by_shard_name, _by_word_in_shard_name, _by_name):
        selection.splits |= find(selection, [path for path in selection.kept if path not in selection.splits])
    # A file of no split is for training.
    splits = {path: selection.splits.get(path, DEFAULT_SPLIT) for path in selection.kept}
    present = {*splits.values()}
    wanted = source.split if source.split in present else _SPLIT_OF_WORD.get(source.split)
    if splits and wanted not in present and (len(present) > 1 or source.split != DEFAULT_SPLIT):
        raise RequestError(
            f"{source.label} has no split '{source.split}'.",
            hint=f"{suggest(source.split, present, 'splits')} The source's `split` chooses one.",
        )
    for path, split in splits.items():
        if split != wanted and len(present) > 1:
            selection.leave_out([path], f"the split {split}")
    selection.remarks += filter(None, [_mixed_remark(selection), _missing_shards_remark(selection)])


def _by_partition(selection: Selection, paths: list[str]) -> dict[str, str]:
    where = selection.source.where
    if where and (_SPLIT_COLUMN,) in parse_where(where).fields:
        return {}  # The filter chooses.
    folders = {path: dict(filter(None, map(partition_in, path.split("/")[:-1]))) for path in paths}
    found = {path: own[_SPLIT_COLUMN] for path, own in folders.items() if _SPLIT_COLUMN in own}
    return found if any(split.lower() in _SPLIT_OF_WORD for split in found.values()) else {}


def _by_shard_name(selection: Selection, paths: list[str]) -> dict[str, str]:
    """`push_to_hub` writes `SPLIT-00000-of-00008`, but other programs put any word there."""
    found = {path: shard[1] for path in paths if (shard := _SHARD.fullmatch(posixpath.basename(path)))}
    kinds = {_SPLIT_OF_WORD.get(split.partition("_")[0]) for split in found.values()}
    return found if len(kinds - {None}) > 1 else {}


def _by_word_in_shard_name(selection: Selection, paths: list[str]) -> dict[str, str]:
    """As in C4's `c4-train.00000-of-01024`, and TFDS's `c4-train.tfrecord-00000-of-01024`."""
    names = {path: posixpath.basename(path) for path in paths}
    found = {
        path: split
        for path, name in names.items()
        if _NUMBERED.search(name) and (split := split_named_in(name))
    }
    return found if len({*found.values()}) > 1 else {}


def _by_name(selection: Selection, paths: list[str]) -> dict[str, str]:
    """With no `train` among them, a `dev-docs.jsonl` is hardly a split."""
    is_asked = selection.source.split != DEFAULT_SPLIT
    root = posixpath.dirname(selection.base) if is_asked else selection.base
    names = {path: path.removeprefix(root) for path in paths if is_asked or path in selection.understood}
    whole_names = not is_asked and DEFAULT_SPLIT not in map(split_named_in, names.values())
    return {
        path: split
        for path, name in names.items()
        if (split := split_named_in(name, whole_names=whole_names))
    }


def _mixed_remark(selection: Selection) -> str | None:
    examples = {
        split_named_in(selection.name_of(path)): path
        for path in selection.kept
        if path not in selection.splits
    }
    examples.pop(None, None)
    if DEFAULT_SPLIT not in examples or len(examples) < 2:
        return None
    return (
        f"{selection.listed(examples.values())} are named like different splits, and all are read. "
        "To keep them apart, name a glob."
    )


def _missing_shards_remark(selection: Selection) -> str | None:
    numbers = defaultdict(set)
    for path in selection.kept if selection.is_folder else ():
        if shard := _SHARD.fullmatch(posixpath.basename(path)):
            numbers[posixpath.dirname(path), shard[1], int(shard[3])].add(shard[2])
    for (_, name, count), present in numbers.items():
        if len(present) < count:
            return f"only {len(present):,} of the {count:,} shards of '{name}' are there."
    return None
