"""Build a run's bundle: the trainer, the lock, and the small local files that the recipe names."""

import functools
import glob
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from podctl import shipped
from podctl.deploy.launched_files import NO_LAUNCHED_FILES, USER_FILES, LaunchedFiles, RecipeInput, is_same
from podctl.notices import notify
from podctl.remote.agents.fleet import Fleet
from podctl.remote.ranges import name_workers
from podctl.remote.transfer.bundle import Bundle
from podctl.remote.worker.files.secrets import is_secret_file
from podctl.remote.worker.protocol import calls
from trainer.spec.errors import RequestError
from trainer.spec.package import bundled_recipes, source_files
from trainer.spec.recipe.hf_config import ADAPTER_CONFIG, CONFIG
from trainer.spec.recipe.origins import RUN_PREFIX
from trainer.spec.recipe.parts import NamedFiles
from trainer.spec.recipe.places import about, dotted
from trainer.spec.recipe.task_files import data_folders, task_configs, with_data_paths
from trainer.spec.recipe.user_code import code_files, split_function
from trainer.spec.sources.files import (
    BESIDE_A_TOKENIZER,
    PLAIN_TEMPLATE,
    PREPARED_MANIFEST,
    TOKENIZER_FILES,
    WEIGHTS_INDEX,
    find_markers,
    format_of,
    has_markers,
    is_local_tokenizer,
    is_url,
    match_files,
    without_side_files,
)
from trainer.spec.storage.pins import split_checkpoint

MAX_SENT_BYTES = 256 << 20
MAX_SENT_FILES = 10_000
_MODEL_FILES = ("*.safetensors", WEIGHTS_INDEX, CONFIG, ADAPTER_CONFIG, *TOKENIZER_FILES, *BESIDE_A_TOKENIZER)
_READ_BY_TASK_CODE = (".jsonl", ".csv", ".tsv", ".parquet", ".jinja")
_RELATIVE_PATH_HINT = "A relative path starts at the recipe's folder or, with --set, at the current one."


def build_bundle(
    named: NamedFiles | None,
    fleet: Fleet,
    *,
    with_weights: bool = True,
    launched: LaunchedFiles = NO_LAUNCHED_FILES,
) -> Bundle:
    """Bundle this release's trainer and the user's files. Files in `launched` come from an earlier bundle."""
    files = user_files(named, fleet, launched, with_weights=with_weights) if named else {}
    return Bundle.of(_trainer_files() | {f"{USER_FILES}{path}": source for path, source in files.items()})


def user_files(
    named: NamedFiles, fleet: Fleet | None, launched: LaunchedFiles, *, with_weights: bool
) -> dict[str, Path]:
    """Map the recipe's path of each file that goes to the workers to the local file to read it from."""
    named = launched.remainder(named)
    copies = launched.copies
    paths = [*user_code_files(named), *_data_files(named, fleet)]
    if clash := next((path for path in paths if path in copies and not is_same(path, copies[path])), None):
        raise RequestError(
            f"{clash} is needed both as it is today and as an earlier run was launched with it.",
            hint="Put what is new in a file of another name, and name that one.",
        )
    paths += [*_tokenizer_files(named, fleet), *_task_files(named)]
    if with_weights:
        paths += _model_files(named, fleet)
    files = {**launched.others, **{path: Path(path) for path in paths}, **copies}
    for path in [path for path, source in files.items() if is_secret_file(source)]:
        notify(f"{path} holds secrets, so it is not sent. Pass a secret with --env.")
        del files[path]
    return {path: files[path] for path in files if with_weights or not path.endswith(".safetensors")}


def trainer_bundle() -> Bundle:
    """Bundle the trainer for a user's program, with the bundled recipes, which its recipe may extend."""
    return Bundle.of(_trainer_files() | {f"recipes/{path.name}": path for path in bundled_recipes().values()})


def _trainer_files() -> dict[str, Path]:
    files = {f"trainer/{path.relative_to(shipped.TRAINER)}": path for path in source_files()}
    project = (shipped.PROJECT / "pyproject.toml", shipped.LOCK, shipped.LIBTPU_PINS)
    return files | {path.name: path for path in project}


def user_code_files(named: NamedFiles) -> list[str]:
    """List the files of the user's code and chat template. Raise if one is missing."""
    files = list[str]()
    functions = {(*key, "transform"): source.transform for key, source in named.sources.items()}
    functions |= named.functions
    mains = {key: split_function(name)[0] for key, name in functions.items() if name}
    if named.chat_template and named.chat_template != PLAIN_TEMPLATE:
        mains["chat_template",] = named.chat_template
    for key, main in mains.items():
        if not os.path.isfile(main):
            raise named.place_of(*key).error(f"{dotted(key)}: there is no file {main}.", _RELATIVE_PATH_HINT)
        files += map(str, code_files(Path(main))) if key in functions else [main]
    return files


def _task_files(named: NamedFiles) -> list[str]:
    """List the user's benchmark task files, and also their code and data if those are small enough."""
    if not (folder := named.eval and named.eval.include_path):
        return []
    files = list[str]()
    configs = task_configs(folder, files.append)
    beside = match_files(glob.escape(folder))
    code = [path for path in beside if path.endswith(".py")]
    # Send only known data formats: the bundle is stored in the run's bucket, and a .json may be a secret key.
    groups = [code, [path for path in beside if code and path.endswith(_READ_BY_TASK_CODE)]]

    def add_data(task_file: str, path: str, is_local: bool) -> str:
        for base in data_folders(task_file, folder, os.getcwd()) if is_local else [os.getcwd()]:
            groups.append(match_files(os.path.normpath(os.path.join(base, os.path.expanduser(path)))))
        return path

    for task_file, config in configs.items():
        with_data_paths(config, functools.partial(add_data, task_file))
    return files + [path for group in groups if _is_small(group) for path in group]


def _is_small(files: list[str]) -> bool:
    return len(files) <= MAX_SENT_FILES and sum(map(os.path.getsize, files)) <= MAX_SENT_BYTES


def _model_files(named: NamedFiles, fleet: Fleet | None) -> Iterator[str]:
    """Yield the files of small local models. Larger ones and checkpoints must already be on the workers."""
    names = {(*key, "from"): model.origin for key, model in named.models.items()}
    names |= {(*key, "base"): model.base for key, model in named.models.items()}
    for key, name in names.items():
        path = (name or "").removeprefix(RUN_PREFIX)
        if not os.path.isabs(path):
            continue
        if path != name:
            # Check only a path that names a step. An unfinished run's folder may not exist yet.
            if split_checkpoint(path)[1] and (lacking := _workers_lacking(glob.escape(path), fleet)):
                raise named.place_of(*key).error(
                    f"{dotted(key)}: there is no checkpoint {path} on {lacking}.",
                    "`podctl checkpoints RUN` lists the steps. Their folder must be reachable from the pod.",
                )
            continue
        files = [str(file) for pattern in _MODEL_FILES for file in Path(path).glob(pattern)]
        has_weights = any(file.endswith(".safetensors") for file in files)
        if has_weights and _is_small(files):
            yield from files
        elif lacking := _workers_lacking(glob.escape(path), fleet):
            raise named.place_of(*key).error(
                f"{dotted(key)}: {path} is not on {lacking}, and launch sends only safetensors of up "
                f"to {MAX_SENT_BYTES >> 20} MiB.",
                "Put it in a bucket, on the Hub, or on a disk that the workers share.",
            )


def _data_files(named: NamedFiles, fleet: Fleet | None) -> Iterator[str]:
    """Yield the files of small sources. Others must be on every worker already, at the same path."""
    for key, source in named.sources.items():
        pattern = source.files or source.tfds
        if not pattern or is_url(pattern):
            continue
        pattern = source.files or glob.escape(pattern)
        place = named.place_of(*key, "files" if source.files else "tfds")
        matches = match_files(pattern)
        marks = find_markers(pattern, matches, match_files) if matches and source.files else []
        try:
            if source.files and not has_markers(matches + marks):
                for path in itertools.filterfalse(is_secret_file, without_side_files(matches)):
                    format_of(path)  # This refuses a format that the trainer cannot read.
        except RequestError as error:
            raise place.error(error.message, error.hint) from None
        if matches and _is_small(matches):
            yield from matches + marks
            folders = set(map(os.path.dirname, matches))
            yield from filter(os.path.isfile, (f"{folder}/{PREPARED_MANIFEST}" for folder in folders))
        elif lacking := _workers_lacking(pattern, fleet):
            if matches:
                raise place.error(
                    f"{source.label} is not on {lacking}, and is past the limit of "
                    f"{MAX_SENT_BYTES >> 20} MiB and {MAX_SENT_FILES:,} files that launch sends.",
                    "Put it in a bucket, on the Hub, or on a disk that the workers share.",
                )
            raise place.error(
                f"{about(key)}no file matches {source.label}, here or on {lacking}.", _RELATIVE_PATH_HINT
            )


def _tokenizer_files(named: NamedFiles, fleet: Fleet | None) -> list[str]:
    name = named.tokenizer
    if not is_local_tokenizer(name):
        return []
    if files := RecipeInput("tokenizer", name).files():
        return files
    if lacking := _workers_lacking(name, fleet):
        raise named.place_of("tokenizer").error(
            f"tokenizer: there is no {name}, here or on {lacking}.",
            "Name a tokenizer.json, a SentencePiece .model, or the folder of one.",
        )
    return []


def _workers_lacking(pattern: str, fleet: Fleet | None) -> str | None:
    if fleet is None:  # The operation runs on this machine, and reports what it does not find.
        return None
    has_match = fleet.call(calls.has_match, pattern=pattern).require_all()
    lacking = [index for index in has_match if not has_match[index]]
    return name_workers(lacking) if lacking else None
