"""Errors that a user can act on. Only entry points print them."""

import difflib
import errno
import os
from collections.abc import Iterable, Sequence

_MIN_SIMILARITY = 0.75  # difflib's ratio for one wrong letter in four


class UserError(Exception):
    """A failure with a known cause, shown without a traceback."""

    exit_status = 1
    has_diverged = False  # If the run's loss diverged, a plain resume is not offered.

    def __init__(self, message: str, *, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    @property
    def with_hint(self) -> str:
        return f"{self.message} {self.hint or ''}".strip()


class WorkError(UserError):
    """The request was valid, but the work failed."""


class TransientError(WorkError):
    """A bucket or an API did not answer, or asked for the call to be made again later."""


class FinalError(WorkError):
    """The work failed in a way that no restart can fix."""


class RequestError(UserError):
    """The request was wrong: trying it again cannot help."""

    exit_status = 2


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `word` is a typo of or, failing that, the only one that starts with `word`."""
    known = sorted(choices)
    if close := difflib.get_close_matches(word, known, n=1, cutoff=_MIN_SIMILARITY):
        return close[0]
    longer = [choice for choice in known if len(word) > 3 and choice.startswith(word)]
    return longer[0] if len(longer) == 1 else None


def suggest(word: str, choices: Iterable[str], noun: str, *, most: int | None = None) -> str:
    """Return a hint that names the nearest choice or, if none is near, lists the choices.

    With `most`, it lists only the first that many, and counts the rest.

    >>> suggest("x", ["c", "b", "a"], "runs", most=2)
    'Valid runs: c, b and 1 more.'
    """
    known = list(choices)
    if near := nearest(word, known):
        return f"Did you mean '{near}'?"
    listed = first_few(known, most) if most else ", ".join(sorted(known))
    return f"Valid {noun}: {listed}." if known else f"There are no {noun} yet."


def first_few(names: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    """List the first names, and count the rest.

    >>> first_few(["a", "b", "c"], most=1)
    'a and 2 more'
    """
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return separator.join(names[:most]) + rest


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def is_disk_full(error: BaseException) -> bool:
    """Match the error's text, because TensorStore does not pass on the errno."""
    causes = f"{error} {error.__cause__}"
    return any(os.strerror(number) in causes for number in (errno.ENOSPC, errno.EDQUOT))


def unshared_folder_error(folder: str, reader: int, writer: int) -> RequestError:
    return RequestError(
        f"The checkpoint folder {folder} is not shared: worker {reader} does not see what worker {writer} "
        "writes there.",
        hint="Use a bucket or a file system that every worker mounts: --storage gs://BUCKET/runs, "
        "or checkpoint.dir in the recipe.",
    )


def no_checkpoint_error(folder: str) -> FinalError:
    return FinalError(
        f"{folder} holds no checkpoint to resume from.",
        hint="Put the run's checkpoints back there, or launch a new run.",
    )


def summary(fault: BaseException) -> str:
    """Describe an error in one line. An HTTP error's own text is left out, as it may hold a signed URL."""
    if (status := getattr(getattr(fault, "response", None), "status_code", None)) is not None:
        return f"the server answered {status}"
    return str(fault).strip().partition("\n")[0] or type(fault).__name__
