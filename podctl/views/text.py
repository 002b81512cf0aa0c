"""Keep other people's text as text on a terminal."""

from rich.text import Text

from podctl.remote.worker.system.text import printable

__all__ = ["plain", "printable"]


def plain(text: str, style: str = "") -> Text:
    """Rich reads markup in a `str`, never in a `Text`."""
    return Text(printable(text), style=style)
