"""The options of `launch`, `resume` and `watch` that say what is done about faults and at the end."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from podctl.cli.options import CLOUD, RECOVERY


class OnFinish(StrEnum):
    keep = "keep"
    delete = "delete"


MaxRestarts = Annotated[
    int | None,
    typer.Option(
        min=0,
        metavar="N",
        help="Restart at most N times after crashes and hangs. Preemptions do not count. Default: "
        "50, or 0 for your own program without --heartbeat.",
        rich_help_panel=RECOVERY,
    ),
]
HangTimeout = Annotated[
    int | None,
    typer.Option(
        min=3,
        max=10**6,
        metavar="SECONDS",
        help="Restart when a step is this late. Default: 90.",
        rich_help_panel=RECOVERY,
    ),
]
Heartbeat = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=10**6,
        metavar="SECONDS",
        help="Restart your own program if it writes nothing to $PODCTL_EVENTS for this long. Its "
        "start may take ten times as long. 0 turns this off.",
        rich_help_panel=RECOVERY,
    ),
]
Finish = Annotated[
    OnFinish | None,
    typer.Option(
        help="With delete, free the pod once the run has succeeded and the queue is empty, even if "
        "later runs fail. The pod stays if this run fails, or if a run is stopped while it trains.",
        rich_help_panel=CLOUD,
    ),
]
Recreate = Annotated[
    bool,
    typer.Option(
        "--recreate",
        help="After a preemption, replace even a pod that podctl did not create.",
        rich_help_panel=CLOUD,
    ),
]
FallbackZones = Annotated[
    str | None,
    typer.Option(
        metavar="ZONE,ZONE",
        help="After a preemption, also ask for a pod in these zones.",
        rich_help_panel=CLOUD,
    ),
]
Webhook = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        envvar="PODCTL_WEBHOOK",
        help="POST JSON to this URL when the run ends or recovers. Default: $PODCTL_WEBHOOK.",
        rich_help_panel=RECOVERY,
    ),
]
Notify = Annotated[
    str | None,
    typer.Option(
        metavar="LINE",
        help="Run this shell line at the same events, with the JSON on its standard input.",
        rich_help_panel=RECOVERY,
    ),
]


def policy_of(
    recreate: bool,
    fallback_zones: str | None,
    max_restarts: int | None = None,
    hang_timeout: int | None = None,
    on_finish: OnFinish | None = None,
    heartbeat: int | None = None,
) -> dict[str, Any]:
    """Only what was given, so that the rest stays as it was."""
    return given(
        recreate=recreate or None,
        fallback_zones=None if fallback_zones is None else fallback_zones.replace(",", " ").split(),
        max_restarts=max_restarts,
        hang_seconds=hang_timeout,
        heartbeat_seconds=heartbeat,
        on_finish=on_finish and on_finish.value,
    )


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
