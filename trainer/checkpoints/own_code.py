"""Notice that the user's code is no longer what a checkpoint was trained with."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from trainer.data.sources.storage import Storage
from trainer.spec.recipe.places import dotted
from trainer.spec.recipe.user_code import code_digests, split_function
from trainer.spec.recipe.yaml_file import KeyPath

# This maps a recipe key to its files' digests, by each file's path on the machine that launched the run.
CodeDigests = dict[str, dict[str, str]]


def digests_of(code: Mapping[KeyPath, str], storage: Storage) -> CodeDigests:
    mains = {dotted(key): Path(split_function(name)[0]) for key, name in code.items()}
    return {
        key: {
            str(main.parent / name): digest
            for name, digest in code_digests(Path(storage.locate(str(main)))).items()
        }
        for key, main in mains.items()
    }


def edits(saved: CodeDigests, now: CodeDigests) -> Iterator[str]:
    """Describe each edited file. Adding or removing a file also edits its importer, or the recipe."""
    for key, files in now.items():
        for path, digest in files.items():
            if saved.get(key, {}).get(path, digest) != digest:
                yield f"{key} changed since the checkpoint: {path} was edited."
