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

USER_FILES = "staged"  # This folder of a bundle holds the user's files, under their absolute paths.


class RecipeInput(NamedTuple):
    """A local file, folder or glob that a recipe names. Equal inputs of two recipes are the same thing."""

    kind: Literal["data", "transform", "code", "template", "tokenizer", "tasks", "weights"]
    path: str  # For data, this is a glob.
    selected: tuple[str, ...] = ()  # the function's name, or the tasks' names

    def files(self, root: str = "") -> list[str]:
        """List the input's files that exist under `root`, without that prefix."""
        located = root + self.path
        paths: Iterable[str | Path]
        if self.kind in ("transform", "code"):
            paths = code_files(Path(located)) if os.path.isfile(located) else ()
        elif self.kind == "tokenizer":
            main = find_tokenizer(located)
            paths = (main, *map(main.parent.joinpath, BESIDE_A_TOKENIZER)) if main else ()
        elif self.kind == "weights":
            paths = Path(located).glob("*.safetensors")
        elif self.kind == "data":
            paths = match_files(glob.escape(root) + self.path)
        else:
            paths = match_files(glob.escape(located))
        return [str(path).removeprefix(root) for path in paths if os.path.isfile(path)]


def inputs_of(named: NamedFiles) -> set[RecipeInput]:
    inputs = [RecipeInput("template", named.chat_template or ""), RecipeInput("tokenizer", named.tokenizer)]
    inputs += [_tasks_input(named), *map(code_input, named.functions.values())]
    for source in named.sources.values():
        inputs += [_data_input(source), _function_input("transform", source.transform)]
    for model in named.models.values():
        inputs += [RecipeInput("weights", model.origin or ""), RecipeInput("weights", model.base or "")]
    return {item for item in inputs if os.path.isabs(item.path)}


def code_input(name: str | None) -> RecipeInput:
    return _function_input("code", name)


def _function_input(kind: Literal["transform", "code"], name: str | None) -> RecipeInput:
    path, function = split_function(name or "")
    return RecipeInput(kind, path, (function,))


def _data_input(source: Source) -> RecipeInput:
    return RecipeInput("data", source.files or glob.escape(source.tfds or ""))


def _tasks_input(named: NamedFiles) -> RecipeInput:
    section = named.eval
    return (
        RecipeInput("tasks", section.include_path or "", tuple(section.tasks))
        if section
        else RecipeInput("tasks", "")
    )


@dataclass(frozen=True)
class LaunchedFiles:
    """Copies of files from unpacked bundles, by the paths that they had on the launching machine."""

    by_input: Mapping[RecipeInput, Mapping[str, Path]] = field(default_factory=dict)
    # These are a bundle's other files, such as a data set's metadata. A local file that is sent replaces one.
    others: Mapping[str, Path] = field(default_factory=dict)

    @classmethod
    def of(
        cls, unpacked: Path, inputs: Iterable[RecipeInput], *, with_others: bool = False
    ) -> "LaunchedFiles":
        """Find `inputs` in an unpacked bundle. Skip any that it lacks, such as data too large to send."""
        root = unpacked / USER_FILES
        by_input = {item: {path: Path(f"{root}{path}") for path in item.files(str(root))} for item in inputs}
        everything = filter(Path.is_file, root.rglob("*")) if with_others else ()
        return cls(
            {item: copies for item, copies in by_input.items() if copies},
            {f"/{copy.relative_to(root)}": copy for copy in everything},
        )

    def __or__(self, other: "LaunchedFiles") -> "LaunchedFiles":
        return LaunchedFiles({**self.by_input, **other.by_input}, {**self.others, **other.others})

    @property
    def copies(self) -> dict[str, Path]:
        return {path: copy for copies in self.by_input.values() for path, copy in copies.items()}

    def remainder(self, named: NamedFiles) -> NamedFiles:
        """Return the part of `named` that has no copies here, and so must come from this machine."""
        stored = self.by_input

        def source_without_copies(source: Source) -> Source:
            keys = ["files", "tfds"] if _data_input(source) in stored else []
            if _function_input("transform", source.transform) in stored:
                keys.append("transform")
            return source.model_copy(update=dict.fromkeys(keys))

        def model_without_copies(model: Model) -> Model:
            names = {"origin": model.origin, "base": model.base}
            keys = [key for key, name in names.items() if RecipeInput("weights", name or "") in stored]
            return model.model_copy(update=dict.fromkeys(keys))

        has_template = RecipeInput("template", named.chat_template or "") in stored
        return replace(
            named,
            sources={key: source_without_copies(source) for key, source in named.sources.items()},
            models={key: model_without_copies(model) for key, model in named.models.items()},
            functions={key: name for key, name in named.functions.items() if code_input(name) not in stored},
            tokenizer="bytes" if RecipeInput("tokenizer", named.tokenizer) in stored else named.tokenizer,
            chat_template=None if has_template else named.chat_template,
            eval=None if _tasks_input(named) in stored else named.eval,
        )

    def differences(self) -> Iterator[str]:
        """Yield one phrase for each local file that now differs from its copy."""
        copies = self.copies
        for path, copy in sorted(copies.items()):
            if not os.path.isfile(path):
                yield f"{path} is not on this machine"
            elif not is_same(path, copy):
                yield f"{path} was edited"
        matches = {path for item in self.by_input if item.kind == "data" for path in item.files()}
        yield from (f"{path} is new" for path in sorted(matches - copies.keys()) if not is_secret_file(path))


def is_same(path: str, copy: Path) -> bool:
    try:
        return filecmp.cmp(path, copy, shallow=False)
    except OSError:
        return False


NO_LAUNCHED_FILES = LaunchedFiles()
