"""The options that `launch`, `resume`, `sweep`, `branch` and `watch` share, declared once."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from podctl.cli.options import CLOUD, HARDWARE, CpuDevices, Overrides, PlatformChoice, Project, Zone

if TYPE_CHECKING:
    from podctl.runs.jobs.launch import Options

Handler = Callable[..., None]
_recovery_option = functools.partial(typer.Option, rich_help_panel="Recovery")
_cloud_option = functools.partial(typer.Option, rich_help_panel=CLOUD)


@dataclasses.dataclass(frozen=True)
class RunOptions:
    overrides: Overrides = None
    detach: Annotated[
        bool, typer.Option("--detach", help="Return once the run has started or is in the queue.")
    ] = False
    queue: Annotated[
        bool,
        typer.Option("--queue", help="Check and stage the run, and return. It starts when the pod is free."),
    ] = False
    as_json: Annotated[
        bool,
        typer.Option("--json", help="At the end, print what `status --json` would. Progress goes to stderr."),
    ] = False
    storage: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="Save checkpoints in this bucket or shared folder. The pod remembers it."
        ),
    ] = None
    platform: PlatformChoice = None
    cpu_devices: CpuDevices = None
    hardware: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Apply the recipe's hardware sections for NAME, such as tpu or v6e-16, in place of "
            "those for the pod.",
            rich_help_panel=HARDWARE,
        ),
    ] = None
    variables: Annotated[
        list[str] | None,
        typer.Option(
            "--env",
            metavar="NAME[=VALUE]",
            help="Set a variable for the run. A bare NAME takes your value, which keeps a secret off the"
            " command line. May be repeated.",
        ),
    ] = None
    max_restarts: Annotated[
        int | None,
        _recovery_option(
            min=0,
            metavar="N",
            help="Restart at most N times after crashes and hangs. Preemptions do not count. Default: "
            "50, or 0 for your own program without --heartbeat.",
        ),
    ] = None
    hang_timeout: Annotated[
        int | None,
        _recovery_option(
            min=3, max=10**6, metavar="SECONDS", help="Restart when a step is this late. Default: 90."
        ),
    ] = None
    heartbeat: Annotated[
        int | None,
        _recovery_option(
            min=0,
            max=10**6,
            metavar="SECONDS",
            help="Restart your own program if it writes nothing to $PODCTL_EVENTS for this long. Its "
            "start may take ten times as long. 0 turns this off.",
        ),
    ] = None
    on_finish: Annotated[
        Literal["keep", "delete"] | None,
        _cloud_option(
            help="With delete, free the pod once the run has succeeded and the queue is empty, even if "
            "later runs fail. The pod stays if this run fails, or if a run is stopped while it trains."
        ),
    ] = None
    recreate: Annotated[
        bool,
        _cloud_option(
            "--recreate", help="After a preemption, replace even a pod that podctl did not create."
        ),
    ] = False
    fallback_zones: Annotated[
        str | None,
        _cloud_option(metavar="ZONE,ZONE", help="After a preemption, also ask for a pod in these zones."),
    ] = None
    webhook: Annotated[
        str | None,
        _recovery_option(
            metavar="URL",
            envvar="PODCTL_WEBHOOK",
            help="POST JSON to this URL when the run ends or recovers. Default: $PODCTL_WEBHOOK.",
        ),
    ] = None
    notify: Annotated[
        str | None,
        _recovery_option(
            metavar="LINE",
            help="Run this shell line at the same events, with the JSON on its standard input.",
        ),
    ] = None
    zone: Zone = None
    project: Project = None

    def policy(self) -> dict[str, Any]:
        """Return only the fields of a `Policy` that were given, so that the rest stays as it was."""
        zones = self.fallback_zones
        return _without_none(
            recreate=self.recreate or None,
            fallback_zones=None if zones is None else zones.replace(",", " ").split(),
            max_restarts=self.max_restarts,
            hang_seconds=self.hang_timeout,
            heartbeat_seconds=self.heartbeat,
            on_finish=self.on_finish,
        )

    def hooks(self) -> dict[str, str]:
        return _without_none(webhook=self.webhook, notify=self.notify)

    def for_launch(self, ask_storage: Callable[[], str | None] = lambda: None) -> "Options":
        from podctl.runs.jobs.launch import Options

        return Options(
            overrides=self.overrides or (),
            storage=self.storage,
            platform=self.platform,
            cpu_devices=self.cpu_devices or 0,
            ask_storage=ask_storage,
            hardware=self.hardware,
            variables=self.variables or (),
            policy=self.policy(),
            hooks=self.hooks(),
            is_queued=self.queue,
        )


def _without_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def with_run_options(
    *, only: Collection[str] = (), without: Collection[str] = ()
) -> Callable[[Handler], Handler]:
    """Show Typer the fields of `RunOptions` in place of a command's keyword parameter `options`."""
    fields = {
        name: field.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, field in inspect.signature(RunOptions).parameters.items()
        if name not in without and (name in only or not only)
    }

    def decorate(command: Handler) -> Handler:
        @functools.wraps(command)
        def expanded(**arguments: Any) -> None:
            options = RunOptions(**{name: arguments.pop(name) for name in fields})
            command(options=options, **arguments)

        parameters: list[inspect.Parameter] = []
        for name, parameter in inspect.signature(command).parameters.items():
            parameters += fields.values() if name == "options" else [parameter]
        expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return expanded

    return decorate
