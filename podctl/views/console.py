"""Print messages, tables and JSON, with nothing in them read as markup or as control characters.

Rich is imported on first use, because it loads slowly, and `--help`, `exec` and `push` do not need it.
"""

import functools
import json
import sys
from typing import TYPE_CHECKING, Any

from podctl.remote.worker.system.text import printable
from trainer.spec.errors import counted

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.text import Text

_WIDTH_IN_A_PIPE = 200


@functools.cache
def out() -> "Console":
    from rich.console import Console

    width = None if sys.stdout.isatty() else _WIDTH_IN_A_PIPE
    return Console(markup=False, highlight=False, emoji=False, width=width)


@functools.cache
def err() -> "Console":
    from rich.console import Console

    return Console(stderr=True, markup=False, highlight=False, emoji=False)


def show(view: "RenderableType") -> None:
    out().print(view)


def say(text: str) -> None:
    out().print(plain(text), soft_wrap=True)


def note(text: str) -> None:
    """Print to standard error, so that standard output stays clean for `--json`."""
    err().print(plain(text, "dim"), soft_wrap=True)


def print_error(message: str, hint: str | None) -> None:
    err().print(plain("error: ", "bold red") + plain(message), soft_wrap=True)
    if hint:
        err().print(plain(hint), soft_wrap=True)


def print_json(value: Any) -> None:
    print(json.dumps(value))


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()


def plain(text: str, style: str = "") -> "Text":
    """Wrap `text` in a `Text`, because Rich would read markup in a `str`."""
    from rich.text import Text

    return Text(printable(text), style=style)


def left_out_line(count: int, noun: str, advice: str = "") -> "list[Text]":
    """Return the "and N more" line that ends a truncated list, or no line if nothing was left out."""
    return [plain(f"  and {counted(count, f'more {noun}')}{advice}", "dim")] if count > 0 else []
