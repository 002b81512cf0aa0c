"""Which files of a folder git would ignore. It needs neither git nor a repository."""

import codecs
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.spec.errors import RequestError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

# Each set of rules, with what to cut from the front of a path, and then put there, for it to apply.
_Rules = list[tuple["GitIgnoreSpec", int, str]]


class Ignored:
    """Call it with paths within `root`, a folder before what is in it. `.git` is ignored too."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._rules = {"": [*_rules(root / ".gitignore", 0, ""), *_inherited(root)]}
        self.count = 0

    def __call__(self, path: str, is_folder: bool) -> bool:
        parent, _, name = path.rpartition("/")
        if name == ".git":
            return True
        if _ignores(self._rules[parent], f"{path}/" if is_folder else path):
            self.count += 1
            return True
        if is_folder:
            own = _rules(self._root / path / ".gitignore", len(path) + 1, "")
            self._rules[path] = own + self._rules[parent]
        return False


def _ignores(rules: _Rules, path: str) -> bool:
    """The nearest file that has a word to say decides."""
    for spec, cut, prefix in rules:
        if (verdict := spec.check_file(prefix + path[cut:]).include) is not None:
            return verdict
    return False


def _inherited(root: Path) -> _Rules:
    """From the folders above, up to the top of the repository."""
    way = [root, *root.parents]
    top = next((depth for depth, folder in enumerate(way) if (folder / ".git").exists()), None)
    if top is None:
        return []
    prefixes = [f"{root.relative_to(folder)}/".removeprefix("./") for folder in way[: top + 1]]
    rules = [
        *(
            rule
            for depth in range(1, top + 1)
            for rule in _rules(way[depth] / ".gitignore", 0, prefixes[depth])
        ),
        *_rules(way[top] / ".git" / "info" / "exclude", 0, prefixes[top]),
    ]
    # Whoever names an ignored folder wants it.
    return [] if top and _ignores([rule for rule in rules if rule[2]], "") else rules


def _rules(path: Path, cut: int, prefix: str) -> _Rules:
    if not os.path.isfile(path):
        return []
    from pathspec import GitIgnoreSpec

    try:
        content = path.read_bytes()
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.", hint="Check its permissions.") from None
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16", "replace") if is_utf16 else os.fsdecode(content).removeprefix("\ufeff")
    patterns: list[Any] = []
    for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n"):
        try:
            patterns += GitIgnoreSpec.from_lines([line], backend="simple").patterns
        except ValueError:  # git passes over such a line too.
            continue
    return [(GitIgnoreSpec(patterns, backend="simple"), cut, prefix)]
