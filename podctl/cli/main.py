"""The `podctl` command: starts, prints errors and picks the exit status."""

import gc
import io
import os
import signal
import sys

from podctl import notices
from trainer.spec.errors import UserError, WorkError
from trainer.spec.open_files import allow_many_files

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # At the usual 700, collecting takes a tenth of the start-up.


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A log may hold what this locale cannot spell.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # To look for them, pydantic reads the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    notices.listen(_note)
    allow_many_files()
    try:
        if sys.argv[1:2] == ["exec"]:
            from podctl.remote.keeper.starting import start_early_if_likely

            start_early_if_likely(sys.argv[2:])
        from podctl.cli.app import build_app  # only now, with fewer collections

        build_app(*sys.argv[1:2])(prog_name="podctl")
    except OSError as error:  # This machine's own disk; faults on workers arrive as `UserError`.
        _fail(WorkError(f"{error}.", hint="Check the space and permissions there."))
    except UserError as error:
        _fail(error)
    finally:
        gc.freeze()  # Python's last collection would only delay the exit.


def _note(text: str) -> None:
    from podctl.views import console

    console.note(text)


def _fail(error: UserError) -> None:
    from podctl.views import console

    console.print_error(error.message, error.hint)
    sys.exit(error.exit_status)


def treat_termination_as_ctrl_c() -> None:
    """Call this in a command that has something to clear up however it is told to end."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
