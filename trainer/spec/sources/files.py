"""Find the files of a `files:` source, tell their formats, and name the standard files beside them."""

import fnmatch
import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

from trainer.spec.errors import RequestError

Format = Literal["jsonl", "text", "csv", "parquet", "arrow", "array_record", "tfrecord"]
Compression = Literal["gzip", "zstd"]

PREPARED_MANIFEST = "podctl-data.json"
TFDS_INFO, TFDS_FEATURES = "dataset_info.json", "features.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
BYTE_VOCABULARY = 259  # the size of the `bytes` tokenizer
TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP = "tokenizer_config.json", "special_tokens_map.json"
CHAT_TEMPLATE, GENERATION_CONFIG = "chat_template.jinja", "generation_config.json"
ADDED_TOKENS, TOOL_TEMPLATE = "added_tokens.json", "additional_chat_templates/tool_use.jinja"
BESIDE_A_TOKENIZER = (
    *(TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, ADDED_TOKENS),
    *(CHAT_TEMPLATE, TOOL_TEMPLATE, GENERATION_CONFIG),
)
PLAIN_TEMPLATE = "plain"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
LINE_FORMATS: tuple[Format, ...] = ("jsonl", "text")

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
    **dict.fromkeys((".arrow", ".arrows", ".feather"), "arrow"),
    **dict.fromkeys((".array_record", ".arrayrecord"), "array_record"),
    **dict.fromkeys((".tfrecord", ".tfrecords"), "tfrecord"),
}
_COMPRESSIONS: dict[str, Compression] = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_COMPRESSIBLE: tuple[Format, ...] = (*LINE_FORMATS, "csv", "tfrecord")
_SHARD_NUMBER = re.compile(r"-\d+(-of-\d+)?$")
_HIVE_FILE = re.compile(r"/\d{6}_\d+(_copy_\d+)?$")  # Of Hive's formats, only Parquet is read.
# `data prepare`, TFDS, `datasets` and Spark write these beside their shards.
_SIDE_FILES = (PREPARED_MANIFEST, TFDS_INFO, TFDS_FEATURES, "state.json", "dataset_dict.json", "_SUCCESS")


def compression_of(path: str) -> Compression | None:
    return _COMPRESSIONS.get(os.path.splitext(path.lower())[1])


def find_format(path: str) -> Format | None:
    is_compressed = compression_of(path) is not None
    name = os.path.splitext(path)[0] if is_compressed else path
    file_format = _FORMATS.get(os.path.splitext(_SHARD_NUMBER.sub("", name.lower()))[1])
    if _HIVE_FILE.search(path):
        return "parquet"
    return None if is_compressed and file_format not in _COMPRESSIBLE else file_format


def format_of(path: str) -> Format:
    if (file_format := find_format(path)) is None:
        raise RequestError(
            f"{path}: cannot tell from the name how to read this file.",
            hint=f"Narrow the glob, or use one of {', '.join(_FORMATS)}. "
            "JSON Lines, text, CSV and TFRecord may add .gz or .zst.",
        )
    return file_format


def without_side_files(paths: Iterable[str]) -> list[str]:
    """Leave out the metadata files beside shards, and hidden ones there, which a bucket's glob matches."""
    paths = list(paths)
    with_shards = {os.path.dirname(path) for path in paths if find_format(path) not in (None, *LINE_FORMATS)}

    def is_side_file(folder: str, name: str) -> bool:
        is_about_shards = folder in with_shards and (name in _SIDE_FILES or name.startswith("."))
        return is_about_shards or name in (PREPARED_MANIFEST, "_SUCCESS")

    return [path for path in paths if not is_side_file(*os.path.split(path))]


def match_files(pattern: str) -> list[str]:
    """Return the local files that match. A folder matches every file below it."""
    matches = glob.glob(pattern, recursive=True)
    if len(matches) == 1 and os.path.isdir(matches[0]):
        matches = glob.glob(os.path.join(glob.escape(matches[0]), "**"), recursive=True)
    return sorted({path for path in matches if os.path.isfile(path)})


def find_tokenizer(name: str) -> Path | None:
    """Return the file of a local tokenizer, given its file or its folder."""
    candidates = [Path(name, file) for file in TOKENIZER_FILES] if os.path.isdir(name) else [Path(name)]
    return next(filter(Path.is_file, candidates), None)


def is_url(path: str) -> bool:
    return "://" in path


def is_local_tokenizer(name: str) -> bool:
    """`name` must come from a resolved recipe, in which a tokenizer's path is absolute."""
    return os.path.isabs(name)


CARD, CARD_YAML, GIT_ATTRIBUTES = "README.md", ".huggingface.yaml", ".gitattributes"
SAVED_STATE, SAVED_DICT, DATASET_INFO = "state.json", "dataset_dict.json", "dataset_info.json"
HUB_CACHE_BRANCH, HUDI_PROPERTIES = "refs/main", ".hoodie/hoodie.properties"

_SAVED = (SAVED_STATE, SAVED_DICT, DATASET_INFO)
_HIDDEN = (CARD_YAML, GIT_ATTRIBUTES, HUDI_PROPERTIES)
_TABLE_NAME = re.compile(r"_SUCCESS|_(common_)?metadata|_temporary|_delta_log|_spark_metadata|part-\d{5}-.*")
_PARTITION = re.compile(r"([^=]+)=(.*)")


def is_folder(pattern: str, matches: Iterable[str]) -> bool:
    """Return whether `pattern` named a folder, and so matched every file below it."""
    last = posixpath.basename(pattern)
    return not any(fnmatch.fnmatchcase(posixpath.basename(path), last) for path in matches)


def find_markers(pattern: str, matches: list[str], match: Callable[[str], list[str]]) -> list[str]:
    """Find the marker files that `matches` may lack: hidden ones, and those beside a glob's matches.

    A marker file, such as `state.json`, shows which program wrote a folder.
    """
    if is_folder(pattern, matches):
        # A bucket's listing has the hidden files already.
        patterns = [] if is_url(pattern) else [f"{pattern.rstrip('/')}/**/{name}" for name in _HIDDEN]
    else:
        parts = pattern.split("/")
        first = next((index for index, part in enumerate(parts) if glob.has_magic(part)), len(parts))
        names = ("*.json",) if is_url(pattern) else (*_SAVED, *_HIDDEN)  # Each costs a listing of a bucket.
        patterns = ["/".join([*parts[:depth], name]) for depth in range(first, len(parts)) for name in names]
    endings = tuple(f"/{name}" for name in (*_SAVED, *_HIDDEN))
    return sorted({path for candidate in patterns for path in match(candidate) if path.endswith(endings)})


def partition_in(name: str) -> tuple[str, str] | None:
    """Return the key and value in the name of a Hive partition's folder, such as `lang=no`."""
    match = _PARTITION.fullmatch(name)
    return (match[1], match[2]) if match else None


def is_table_marker(name: str) -> bool:
    return bool(_TABLE_NAME.fullmatch(name) or partition_in(name))


def has_markers(paths: Iterable[str]) -> bool:
    """Return whether any name in these paths marks a known kind of folder. If not, every file is data."""
    names = {name for path in paths for name in path.split("/")}
    markers = {CARD, PREPARED_MANIFEST, *_SAVED, *_HIDDEN, "snapshots"}
    return any(name in markers or is_table_marker(name) for name in names)
