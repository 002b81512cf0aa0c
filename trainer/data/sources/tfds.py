"""Find the shards of a prepared TFDS data set, from the two JSON files that describe it."""

import glob
import json
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainer.data.sources.data_file import DataFile
from trainer.data.sources.storage import Storage
from trainer.spec.errors import RequestError, suggest
from trainer.spec.recipe.source import Source
from trainer.spec.sources.files import TFDS_FEATURES, TFDS_INFO, is_url

_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_MAX_JSON_BYTES = 16 << 20


def list_tfds_files(source: Source, storage: Storage) -> list[DataFile]:
    root = source.label.rstrip("/")
    matches = storage.match(f"{root if is_url(root) else glob.escape(root)}/**")
    files = {file.path: file for file in matches}
    folder = _choose_folder(source, [path for path in files if posixpath.basename(path) == TFDS_INFO])
    info_path, features_path = f"{folder}/{TFDS_INFO}", f"{folder}/{TFDS_FEATURES}"
    try:
        info = _read_json(files[info_path], storage)
        splits = {split["name"]: split for split in info["splits"]}
        if source.split not in splits:
            raise RequestError(
                f"{folder} has no split '{source.split}'.", hint=suggest(source.split, splits, "splits")
            )
        names = list(_shard_names(info, splits[source.split]))
        features = _read_json(files[features_path], storage) if features_path in files else {}
        lists = sorted(set(_list_features(features.get("content", features), "", is_in_sequence=False)))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise RequestError(
            f"{folder} is not described as TFDS describes a data set ({error!r:.100}).",
            hint=f"Check {TFDS_INFO} and {TFDS_FEATURES}, or name the shards with `files`.",
        ) from None
    if missing := [name for name in names if f"{folder}/{name}" not in files]:
        raise RequestError(
            f"{folder} lacks {len(missing)} of its {len(names)} shards, such as {missing[0]}.",
            hint="Copy the whole data set, or prepare it again.",
        )
    return [replace(files[f"{folder}/{name}"], lists=lists) for name in names]


def _choose_folder(source: Source, infos: list[str]) -> str:
    """Choose the newest version of the configuration. TFDS stores them as NAME/[CONFIG/]VERSION."""
    folders = [posixpath.dirname(path) for path in infos if "incomplete" not in path.split("/")[-2]]
    parents = {posixpath.basename(parent): parent for parent in map(posixpath.dirname, folders)}
    if not folders:
        raise RequestError(
            f"There is no {TFDS_INFO} in or below {source.label}.",
            hint="Name the folder of a data set that TFDS has prepared, such as ~/tensorflow_datasets/c4.",
        )
    name = source.config or (next(iter(parents)) if len(parents) == 1 else None)
    if name not in parents:
        problem = f"has no config '{name}'" if name else "holds several configurations"
        raise RequestError(f"{source.label} {problem}.", hint=f"Set config to one of: {', '.join(parents)}.")
    return max(
        (folder for folder in folders if posixpath.dirname(folder) == parents[name]),
        key=lambda folder: [int(part) for part in re.findall(r"\d+", posixpath.basename(folder))],
    )


def _read_json(file: DataFile, storage: Storage) -> Any:
    with storage.open(file) as stream:
        return json.loads(stream.read(_MAX_JSON_BYTES))


def _shard_names(info: dict[str, Any], split: dict[str, Any]) -> Iterator[str]:
    count = len(split["shardLengths"]) if "shardLengths" in split else int(split["numShards"])
    for index in range(count):
        values = {
            "DATASET": info["name"],
            "SPLIT": split["name"],
            "FILEFORMAT": info.get("fileFormat", "tfrecord"),
            "SHARD_INDEX": f"{index:05}",
            "NUM_SHARDS": f"{count:05}",
            "SHARD_X_OF_Y": f"{index:05}-of-{count:05}",
        }
        parts = re.split(r"\{(\w+)\}", split.get("filepathTemplate", _USUAL_TEMPLATE))
        yield "".join(values[part] if order % 2 else part for order, part in enumerate(parts))


def _list_features(feature: dict[str, Any], name: str, *, is_in_sequence: bool) -> Iterator[str]:
    """Yield the features that are lists. A tf.Example stores one value and a list of one alike."""
    if members := feature.get("featuresDict", feature).get("features"):
        for key, member in members.items():
            yield from _list_features(member, f"{name}/{key}".lstrip("/"), is_in_sequence=is_in_sequence)
    elif sequence := feature.get("sequence"):
        yield from _list_features(sequence["feature"], name, is_in_sequence=True)
    elif is_in_sequence or feature.get("tensor", {}).get("shape", {}).get("dimensions"):
        yield name
