"""The `podctl` command: wires the commands together, prints errors and picks the exit status."""

import gc
import io
import sys
from typing import Annotated

import typer

from podctl import notices
from podctl.cli import (
    bench,
    cloud,
    comparing,
    copying,
    data,
    doctor,
    evaluation,
    experiments,
    housekeeping,
    launching,
    models,
    plan,
    pods,
    queue,
    shells,
    watch,
    watching,
)
from trainer.spec.errors import UserError, WorkError
from trainer.spec.open_files import allow_many_files

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # At the usual 700, collecting takes a tenth of the start-up.

# Plain help, because Rich would read `node[01-16]` as markup, and takes time to import.
app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
pod_app = typer.Typer(no_args_is_help=True, help="Create, add, list, show and remove pods.")
data_app = typer.Typer(no_args_is_help=True, help="Look at training data, check it, and convert it.")

queue_app = typer.Typer(invoke_without_command=True, callback=queue.queue)

app.command()(plan.plan)
app.command()(comparing.recipes)
app.command(cls=launching.LaunchCommand)(launching.launch)
for command in (
    experiments.sweep,
    experiments.branch,
    watching.status,
    watching.logs,
    watching.metrics,
    watching.runs,
    launching.stop,
    launching.resume,
    watch.watch,
    watching.profile,
    comparing.compare,
    comparing.report,
    comparing.show,
    housekeeping.checkpoints,
    housekeeping.rm,
    housekeeping.gc,
    models.export,
    models.generate,
):
    app.command()(command)
app.command("eval")(evaluation.evaluate)
app.command("exec")(shells.execute)
for tool in (shells.attach, copying.push, copying.pull, shells.forward, doctor.doctor, bench.bench):
    app.command()(tool)
for pod_command in (cloud.create, pods.add, pods.ls, pods.show, pods.rm, pods.delete, pods.accelerators):
    pod_app.command()(pod_command)
queue_app.command()(queue.move)
app.add_typer(queue_app, name="queue")
app.add_typer(pod_app, name="pod")
for data_command in (data.preview, data.check, data.prepare):
    data_app.command()(data_command)
app.add_typer(data_app, name="data")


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
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    notices.listen(_note)
    allow_many_files()
    try:
        app(prog_name="podctl")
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
