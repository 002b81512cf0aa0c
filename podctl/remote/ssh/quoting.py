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
# True in sh, bash and zsh, with no process started. The first test fails in fish, and the second in csh.
_IS_BOURNE = r"""test '\\' = \\\\ && test '\!' != \!"""


def command_line(words: Sequence[str]) -> str:
    line = " ".join(map(_quote, words))
    if "\n" not in line:
        return line
    # No spelling of a newline suits both csh and the rest. csh is gone before it reads the second line.
    escaped = shlex.join(words).replace("\\", "\\\\").replace("\n", "\\n")
    by_sh = command_line(["/bin/sh", "-c", 'eval "$(printf %b "$1")"', "sh", escaped])
    return f"{_IS_CSH} && exec {by_sh}\n{line}"


def print_marker(token: str) -> str:
    """Prints `podctl-TOKEN:` on both streams, and on standard output the login shell's pid after it.

    The text is not in the line itself, which an error or a trace may repeat.
    """
    script = f'printf "podctl-%s:%s\\n" {token} {{pid}}; printf "podctl-%s:\\n" {token} >&2'
    own, by_sh = script.format(pid="$$"), script.format(pid="$PPID")
    return f"{_IS_BOURNE} && eval '{own}' || /bin/sh -c '{by_sh}'"


def _quote(word: str) -> str:
    if _PLAIN.fullmatch(word):
        return word
    return _PIECE.sub(lambda piece: f"\\{piece[1]}" if piece[1] else f"'{piece[0]}'", word) or "''"
