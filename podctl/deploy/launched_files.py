"""Take the files that a recipe names from a run's stored bundle, in place of this machine's."""

import filecmp
import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from podctl.remote.worker.files.secrets import is_secret_file
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.parts import NamedFiles
from trainer.spec.recipe.source import Source
from trainer.spec.recipe.user_code import code_files, split_function
from trainer.spec.sources.files import BESIDE_A_TOKENIZER, find_tokenizer, match_files

USER_FILES = "staged"  # The folder of a bundle in which the user's files lie under their absolute paths.


class Input(NamedTuple):
    """Something on this machine that a recipe names. Two recipes name the same thing if these are equal."""

    kind: Literal["data", "transform", "code", "template", "tokenizer", "tasks", "weights"]
    path: str  # For data, this is a glob.
    selected: tuple[str, ...] = ()  # The function in that file, or the tasks in that folder.

    def files(self, root: str = "") -> list[str]:
        """The paths of its files, as far as they exist under `root`."""
        located = root + self.path
        found: Iterable[str | Path]
        if self.kind in ("transform", "code"):
            found = code_files(Path(located)) if os.path.isfile(located) else ()
        elif self.kind == "tokenizer":
            main = find_tokenizer(located)
            found = (main, *map(main.parent.joinpath, BESIDE_A_TOKENIZER)) if main else ()
        elif self.kind == "weights":
            found = Path(located).glob("*.safetensors")
        else:
            found = match_files(
                glob.escape(root) + self.path if self.kind == "data" else glob.escape(located)
            )
        return [str(path).removeprefix(root) for path in found if os.path.isfile(path)]


def inputs_of(named: NamedFiles) -> set[Input]:
    inputs = {
        *map(_data_input, named.sources.values()),
        *(_function_input("transform", source.transform) for source in named.sources.values()),
        *(code_input(name) for name in named.functions.values()),
        *(
            Input("weights", name or "")
            for model in named.models.values()
            for name in (model.origin, model.base)
        ),
        Input("template", named.chat_template or ""),
        Input("tokenizer", named.tokenizer),
        _tasks_input(named),
    }
    return {each for each in inputs if os.path.isabs(each.path)}


def code_input(name: str | None) -> Input:
    return _function_input("code", name)


def _function_input(kind: Literal["transform", "code"], name: str | None) -> Input:
    path, function = split_function(name or "")
    return Input(kind, path, (function,))


def _data_input(source: Source) -> Input:
    return Input("data", source.files or glob.escape(source.tfds or ""))


def _tasks_input(named: NamedFiles) -> Input:
    section = named.eval
    return Input("tasks", section.include_path or "", tuple(section.tasks)) if section else Input("tasks", "")


@dataclass(frozen=True)
class LaunchedFiles:
    """Copies of files from unpacked bundles, by the paths that they had on the launching machine."""

    by_input: Mapping[Input, Mapping[str, Path]] = field(default_factory=dict)
    # The rest of a bundle, such as the marks beside a data set. A file that is taken today replaces these.
    others: Mapping[str, Path] = field(default_factory=dict)

    @classmethod
    def of(cls, unpacked: Path, inputs: Iterable[Input], *, with_others: bool = False) -> "LaunchedFiles":
        """An input that the bundle lacks, such as data that was too large to send, is left out."""
        root = unpacked / USER_FILES
        found = {each: {path: Path(f"{root}{path}") for path in each.files(str(root))} for each in inputs}
        everything = filter(Path.is_file, root.rglob("*")) if with_others else ()
        return cls(
            {each: copies for each, copies in found.items() if copies},
            {f"/{copy.relative_to(root)}": copy for copy in everything},
        )

    def __or__(self, stronger: "LaunchedFiles") -> "LaunchedFiles":
        return LaunchedFiles({**self.by_input, **stronger.by_input}, {**self.others, **stronger.others})

    @property
    def copies(self) -> dict[str, Path]:
        return {path: copy for copies in self.by_input.values() for path, copy in copies.items()}

    def remainder(self, named: NamedFiles) -> NamedFiles:
        """The part of `named` that must come from this machine."""

        def source_without_copies(source: Source) -> Source:
            is_stored = {
                **dict.fromkeys(("files", "tfds"), _data_input(source) in self.by_input),
                "transform": _function_input("transform", source.transform) in self.by_input,
            }
            return source.model_copy(update={key: None for key in is_stored if is_stored[key]})

        def model_without_copies(model: Model) -> Model:
            names = {"origin": model.origin, "base": model.base}
            return model.model_copy(
                update={
                    key: None for key, name in names.items() if Input("weights", name or "") in self.by_input
                }
            )

        stored = self.by_input
        return replace(
            named,
            sources={key: source_without_copies(source) for key, source in named.sources.items()},
            models={key: model_without_copies(model) for key, model in named.models.items()},
            functions={key: name for key, name in named.functions.items() if code_input(name) not in stored},
            tokenizer="bytes" if Input("tokenizer", named.tokenizer) in stored else named.tokenizer,
            chat_template=None
            if Input("template", named.chat_template or "") in stored
            else named.chat_template,
            eval=None if _tasks_input(named) in stored else named.eval,
        )

    def differences(self) -> Iterator[str]:
        """How this machine's files now differ from the copies, one phrase for each file."""
        copies = self.copies
        for path, copy in sorted(copies.items()):
            if not os.path.isfile(path):
                yield f"{path} is not on this machine"
            elif not is_same(path, copy):
                yield f"{path} was edited"
        matches = {path for each in self.by_input if each.kind == "data" for path in each.files()}
        yield from (f"{path} is new" for path in sorted(matches - copies.keys()) if not is_secret_file(path))


def is_same(path: str, copy: Path) -> bool:
    try:
        return filecmp.cmp(path, copy, shallow=False)
    except OSError:
        return False


NONE_LAUNCHED = LaunchedFiles()
