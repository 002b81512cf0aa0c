"""Keep other people's text as text on a terminal."""

from rich.text import Text

from podctl.remote.worker.system.text import printable
from trainer.spec.errors import counted

__all__ = ["left_out_line", "plain", "printable"]


def plain(text: str, style: str = "") -> Text:
    """Rich reads markup in a `str`, never in a `Text`."""
    return Text(printable(text), style=style)


def left_out_line(count: int, noun: str, advice: str = "") -> list[Text]:
    """The line that ends a list of lines that was cut short, if it was. `first_few` is for a sentence."""
    return [plain(f"  and {counted(count, f'more {noun}')}{advice}", "dim")] if count > 0 else []
