"""The entry point. It builds the app, prints errors and picks the exit status."""

import gc
import io
import os
import signal
import sys

from podctl import notices
from podctl.views import console
from trainer.spec.errors import UserError, WorkError
from trainer.spec.open_files import allow_many_files

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # At the usual 700, collecting takes a tenth of the start-up.


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may be unable to encode a log's text.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # To look for plugins, pydantic would read the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    notices.listen(console.note)
    allow_many_files()
    try:
        if sys.argv[1:2] == ["exec"]:
            from podctl.remote.keeper.starting import start_early_if_likely

            start_early_if_likely(sys.argv[2:])
        from podctl.cli.app import build_app  # This import is faster after gc.set_threshold.

        build_app(*sys.argv[1:2])(prog_name="podctl")
    except OSError as error:  # This is a local fault. Faults on workers arrive as `UserError`.
        _fail(WorkError(f"{error}.", hint="Check the space and permissions there."))
    except UserError as error:
        _fail(error)
    finally:
        gc.freeze()  # Python's last collection would only delay the exit.


def _fail(error: UserError) -> None:
    console.print_error(error.message, error.hint)
    sys.exit(error.exit_status)


def treat_termination_as_ctrl_c() -> None:
    """Turn SIGTERM and SIGHUP into KeyboardInterrupt, for a command that must clean up when it ends."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP, and that must stay so.
            signal.signal(number, signal.default_int_handler)
