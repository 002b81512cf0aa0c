"""Notice that the user's code is no longer what a checkpoint was trained with."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from trainer.data.sources.storage import Storage
from trainer.spec.recipe.places import dotted
from trainer.spec.recipe.user_code import code_digests, split_function
from trainer.spec.recipe.yaml_file import KeyPath

# By the recipe's key, and then by each file's path on the machine that launched the run.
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
    """A file that was added or removed shows in the one that imports it, or in the recipe."""
    for key, files in now.items():
        for path, digest in files.items():
            if saved.get(key, {}).get(path, digest) != digest:
                yield f"{key} changed since the checkpoint: {path} was edited."
