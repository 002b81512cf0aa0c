"""Which data files a `files:` source means, and how each is read."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from trainer.spec.errors import RequestError

Format = Literal["jsonl", "text", "csv", "parquet", "arrow", "array_record", "tfrecord"]
Compression = Literal["gzip", "zstd"]

PREPARED_MANIFEST = "podctl-data.json"
TFDS_INFO, TFDS_FEATURES = "dataset_info.json", "features.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
BYTE_VOCABULARY = 259  # of the `bytes` tokenizer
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
# What `data prepare`, TFDS, `datasets` and Spark write beside their shards.
_SIDE_FILES = (PREPARED_MANIFEST, TFDS_INFO, TFDS_FEATURES, "state.json", "dataset_dict.json", "_SUCCESS")


def compression_of(path: str) -> Compression | None:
    return _COMPRESSIONS.get(os.path.splitext(path.lower())[1])


def find_format(path: str) -> Format | None:
    is_compressed = compression_of(path) is not None
    name = os.path.splitext(path)[0] if is_compressed else path
    found = _FORMATS.get(os.path.splitext(_SHARD_NUMBER.sub("", name.lower()))[1])
    if _HIVE_FILE.search(path):
        return "parquet"
    return None if is_compressed and found not in _COMPRESSIBLE else found


def format_of(path: str) -> Format:
    if (found := find_format(path)) is None:
        raise RequestError(
            f"{path}: cannot tell from the name how to read this file.",
            hint=f"Narrow the glob, or use one of {', '.join(_FORMATS)}. "
            "JSON Lines, text, CSV and TFRecord may add .gz or .zst.",
        )
    return found


def without_side_files(paths: Iterable[str]) -> list[str]:
    """Leave out what describes the shards beside it, and hidden files, which a bucket's glob matches."""
    paths = list(paths)
    with_shards = {os.path.dirname(path) for path in paths if find_format(path) not in (None, *LINE_FORMATS)}

    def is_side_file(folder: str, name: str) -> bool:
        is_about_shards = folder in with_shards and (name in _SIDE_FILES or name.startswith("."))
        return is_about_shards or name in (PREPARED_MANIFEST, "_SUCCESS")

    return [path for path in paths if not is_side_file(*os.path.split(path))]


def match_files(pattern: str) -> list[str]:
    """The files on this machine that match. A folder stands for every file below it."""
    matches = glob.glob(pattern, recursive=True)
    if len(matches) == 1 and os.path.isdir(matches[0]):
        matches = glob.glob(os.path.join(glob.escape(matches[0]), "**"), recursive=True)
    return sorted({path for path in matches if os.path.isfile(path)})


def find_tokenizer(name: str) -> Path | None:
    """The file of a local tokenizer that is named by its file or its folder."""
    candidates = [Path(name, file) for file in TOKENIZER_FILES] if os.path.isdir(name) else [Path(name)]
    return next(filter(Path.is_file, candidates), None)


def is_url(path: str) -> bool:
    return "://" in path


def is_local_tokenizer(name: str) -> bool:
    """For a resolved recipe, in which a tokenizer's path is absolute."""
    return os.path.isabs(name)
