"""Print messages, tables and JSON, with nothing in them read as markup or as control characters."""

import json
import sys
from typing import Any

from rich.console import Console, RenderableType
from rich.text import Text

from podctl.remote.worker.system.text import printable
from trainer.spec.errors import counted

_WIDTH_IN_A_PIPE = 200

out = Console(
    markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _WIDTH_IN_A_PIPE
)
err = Console(stderr=True, markup=False, highlight=False, emoji=False)


def show(view: RenderableType) -> None:
    out.print(view)


def say(text: str) -> None:
    out.print(plain(text), soft_wrap=True)


def note(text: str) -> None:
    """For what is not the command's result, so that standard output stays clean for `--json`."""
    err.print(plain(text, "dim"), soft_wrap=True)


def print_error(message: str, hint: str | None) -> None:
    err.print(plain("error: ", "bold red") + plain(message), soft_wrap=True)
    if hint:
        err.print(plain(hint), soft_wrap=True)


def print_json(value: Any) -> None:
    print(json.dumps(value))


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()


def plain(text: str, style: str = "") -> Text:
    """Rich reads markup in a `str`, never in a `Text`."""
    return Text(printable(text), style=style)


def left_out_line(count: int, noun: str, advice: str = "") -> list[Text]:
    """The line that ends a list of lines that was cut short, if it was. `first_few` is for a sentence."""
    return [plain(f"  and {counted(count, f'more {noun}')}{advice}", "dim")] if count > 0 else []
