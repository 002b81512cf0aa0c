"""Messages for the user from code that cannot print. The CLI listens for them and prints them."""

from collections.abc import Callable

_listeners: list[Callable[[str], None]] = []
_sent: set[str] = set()


def listen(listener: Callable[[str], None]) -> None:
    _listeners.append(listener)


def notify(text: str) -> None:
    """Send each distinct text only once, since every worker's thread may report the same thing."""
    if text not in _sent:
        _sent.add(text)
        for listener in _listeners:
            listener(text)
