"""The `podctl` command: wires the commands together, prints errors and picks the exit status."""

import io
import sys
from typing import Annotated

import typer

from podctl.cli import launching, pods, watching
from trainer.spec.errors import UserError, WorkError

# Plain help, because Rich would read `node[01-16]` as markup, and takes time to import.
app = typer.Typer(
    no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
)
pod_app = typer.Typer(no_args_is_help=True, help="Add, list, show and remove pods.")

for command in (launching.launch, watching.status, watching.logs, watching.metrics, watching.runs):
    app.command()(command)
app.command()(launching.stop)
app.command()(launching.resume)
for pod_command in (pods.add, pods.ls, pods.show, pods.rm):
    pod_app.command()(pod_command)
app.add_typer(pod_app, name="pod")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"podctl {version('podctl')}")
        raise typer.Exit


@app.callback()
def _podctl(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train language models on a pod, from your laptop. Try: podctl launch --pod local llama"""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A log may hold what this locale cannot spell.
    try:
        app(prog_name="podctl")
    except OSError as error:  # This machine's own disk; faults on workers arrive as `UserError`.
        _fail(WorkError(f"{error}.", hint="Check the space and permissions there."))
    except UserError as error:
        _fail(error)


def _fail(error: UserError) -> None:
    from podctl.cli import console

    console.complain(error.message, error.hint)
    sys.exit(error.exit_status)
