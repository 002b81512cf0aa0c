"""Things that the user should hear while a command goes on, from layers that print nothing themselves."""

from collections.abc import Callable

_listeners: list[Callable[[str], None]] = []
_told: set[str] = set()


def listen(listener: Callable[[str], None]) -> None:
    _listeners.append(listener)


def notify(text: str) -> None:
    """Each text is told once, though every worker's thread may bring it up."""
    if text not in _told:
        _told.add(text)
        for listener in _listeners:
            listener(text)
