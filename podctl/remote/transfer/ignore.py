"""Decide which files of a folder git would ignore. git is asked only for its tracked files and settings.

pathspec reads the rules, because both `git ls-files` and dulwich skip a `.gitignore` in UTF-16, and would
then send the files that it excludes. git may also be missing, and dulwich took 1.8 times as long on 10,000
files.
"""

import os
import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from podctl.notices import notify
from trainer.spec.errors import RequestError
from trainer.spec.text import decode

# pathspec lets a pattern match all that is below its match, so `data/**` would defeat `!data/keep`.
# With this suffix on both the pattern and the path, only the path itself can match.
_END = "/\0"


class _Rule(NamedTuple):
    matches: Callable[[str], object]
    ignores: bool
    only_folders: bool
    # Dropping `cut` characters from a path and prepending `prefix` makes it relative to the rule's file.
    cut: int
    prefix: str


_EVERYTHING = _Rule(bool, ignores=True, only_folders=False, cut=0, prefix="")


class IgnoreRules:
    """Call it with paths within `root`, and with each folder before its contents. `.git` is ignored too."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._rules = {"": [*_rules(root / ".gitignore", 0, ""), *_inherited(root)]}
        self._unasked_repositories = [] if _depth_in_repository(root) is None else [""]
        self._tracked: set[str] = set()  # tracked files, and their parent folders
        self.left_out: list[str] = []  # A folder ends in a slash, and stands for all within it.

    def __call__(self, path: str, is_folder: bool) -> bool:
        parent, _, name = path.rpartition("/")
        if name == ".git":
            return True
        is_listed = _ignores(self._rules[parent], path, is_folder)
        if is_listed and not self._is_tracked(path):
            self.left_out.append(f"{path}/" if is_folder else path)
            return True
        if is_folder:
            folder_rules = _rules(self._root / path / ".gitignore", len(path) + 1, "")
            self._rules[path] = [_EVERYTHING] if is_listed else [*folder_rules, *self._rules[parent]]
            if os.path.exists(self._root / path / ".git"):
                self._unasked_repositories.append(f"{path}/")
        return False

    def _is_tracked(self, path: str) -> bool:
        while self._unasked_repositories:
            prefix = self._unasked_repositories.pop()
            for file in _tracked_files(self._root / prefix):
                ancestor = prefix + file
                while ancestor and ancestor not in self._tracked:
                    self._tracked.add(ancestor)
                    ancestor = ancestor.rpartition("/")[0]
        return path in self._tracked


def _ignores(rules: list[_Rule], path: str, is_folder: bool) -> bool:
    for rule in rules:
        if (is_folder or not rule.only_folders) and rule.matches(f"{rule.prefix}{path[rule.cut :]}{_END}"):
            return rule.ignores
    return False


def _depth_in_repository(root: Path) -> int | None:
    ancestors = enumerate([root, *root.parents])
    return next((depth for depth, folder in ancestors if os.path.exists(folder / ".git")), None)


class _GitError(Exception):
    pass


def _git(folder: Path, *arguments: str) -> str:
    # A repository's own configuration could otherwise name a program for git to run.
    command = ["git", "-c", "core.fsmonitor=", "-C", str(folder), *arguments]
    try:
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    except FileNotFoundError:
        raise _GitError("there is no `git` command") from None
    if answer.returncode:
        raise _GitError(answer.stderr.decode(errors="replace").partition("\n")[0])
    return os.fsdecode(answer.stdout)


def _tracked_files(folder: Path) -> list[str]:
    try:
        return _git(folder, "ls-files", "-z").split("\0")[:-1]
    except _GitError as cause:
        notify(
            f"warning: a file in {folder} that .gitignore lists is left out even if git tracks it ({cause})."
        )
        return []


def _inherited(root: Path) -> list[_Rule]:
    """Return the rules of the parent folders within the repository, and then the user's global ones."""
    ancestors, top = [root, *root.parents], _depth_in_repository(root)
    if top is None:
        return []
    files = [(folder, ".gitignore") for folder in ancestors[1 : top + 1]]
    files += [(ancestors[top], ".git/info/exclude"), (ancestors[top], _global_ignore_file(root))]
    rules = [
        rule
        for folder, name in files
        for rule in _rules(folder / name, 0, f"{root.relative_to(folder)}/".removeprefix("./"))
    ]
    # If the user names a folder that these rules ignore, they do not apply.
    about_root = [rule._replace(prefix=rule.prefix[:-1]) for rule in rules]
    return [] if top and _ignores(about_root, "", is_folder=True) else rules


def _global_ignore_file(folder: Path) -> str:
    try:
        return _git(folder, "config", "--path", "core.excludesFile").rstrip("\n")
    except _GitError:
        return os.path.join(
            os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git/ignore"
        )


def _rules(path: Path, cut: int, prefix: str) -> Iterator[_Rule]:
    """Yield a file's rules from last to first, because the last one that matches decides."""
    if not os.path.isfile(path):
        return
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

    for line in reversed(_lines(path)):
        line = re.sub(r"(?<!\\) +$", "", line)
        glob = line.removeprefix("!").removesuffix("/")
        if not glob or line.startswith("#"):
            continue
        start = "/" if "/" in glob else "**/"  # Only a pattern with no slash applies at every depth.
        glob = f"{glob}/*" if glob == "**" or glob.endswith("/**") else glob
        try:
            regex = GitIgnoreSpecPattern(f"{start}{glob.removeprefix('/')}{_END}").regex
        except (ValueError, re.error):  # git skips such a line too.
            continue
        if regex:
            yield _Rule(regex.search, not line.startswith("!"), line.endswith("/"), cut, prefix)


def _lines(path: Path) -> list[str]:
    try:
        text = decode(path.read_bytes(), "surrogateescape")  # A name need not be UTF-8.
    except UnicodeDecodeError:
        raise RequestError(f"{path} is not valid UTF-16 text.", hint="Save the file as UTF-8.") from None
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.", hint="Check its permissions.") from None
    return re.split(r"\r\n|\r|\n", text)
