"""Write words as a line for a login shell, which may be sh, bash, zsh, fish, csh or tcsh."""

import re
import shlex
from collections.abc import Sequence

# zsh expands `=x` where a word or a value starts, and a leading % names a job in csh and fish.
_PLAIN = re.compile(r"(?![=%])(?!.*[=:]=)[A-Za-z0-9_@%+=:,./-]+")
# Within single quotes, csh still expands ! and fish still reads backslashes.
_PIECE = re.compile(r"([!\\'])|[^!\\']+")
# Only csh drops the backslash from the first of these two words.
_IS_CSH = r"""/bin/sh -c '[ "$0" = "$1" ]' '\!' \!"""
# This succeeds in sh, bash and zsh, with no new process. The first test fails in fish, the second in csh.
_IS_BOURNE = r"""test '\\' = \\\\ && test '\!' != \!"""


def command_line(words: Sequence[str]) -> str:
    line = " ".join(map(_quote, words))
    if "\n" not in line:
        return line
    # No quoting of a newline suits both csh and the others, so csh execs sh before it reads the second line.
    escaped = shlex.join(words).replace("\\", "\\\\").replace("\n", "\\n")
    by_sh = command_line(["/bin/sh", "-c", 'eval "$(printf %b "$1")"', "sh", escaped])
    return f"{_IS_CSH} && exec {by_sh}\n{line}"


def print_marker(token: str) -> str:
    """Return a line that prints `podctl-TOKEN:` on both streams, and the login shell's pid on stdout.

    The marker is not literally in the line, because an error message or a shell trace may repeat the line.
    """
    script = f'printf "podctl-%s:%s\\n" {token} {{pid}}; printf "podctl-%s:\\n" {token} >&2'
    builtin, by_sh = script.format(pid="$$"), script.format(pid="$PPID")
    return f"{_IS_BOURNE} && eval '{builtin}' || /bin/sh -c '{by_sh}'"


def _quote(word: str) -> str:
    if _PLAIN.fullmatch(word):
        return word
    return _PIECE.sub(lambda piece: f"\\{piece[1]}" if piece[1] else f"'{piece[0]}'", word) or "''"
