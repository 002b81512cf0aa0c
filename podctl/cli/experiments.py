"""`sweep` and `branch`."""

from typing import TYPE_CHECKING, Annotated

import typer

from podctl.cli.launching import Detach, Hardware, Queue, StatusAsJson, Storage, Variables, ask_storage
from podctl.cli.options import (
    CpuDevices,
    Overrides,
    PlatformChoice,
    PodOption,
    Project,
    RecipeName,
    Zone,
    pod_option,
    pod_ref,
    run_argument,
)
from podctl.cli.recovery_options import (
    FallbackZones,
    Finish,
    HangTimeout,
    MaxRestarts,
    Notify,
    Recreate,
    Webhook,
    given,
    policy_of,
)

if TYPE_CHECKING:
    from podctl.runs.supervisor.attempts import Started
    from podctl.views.launch_progress import LaunchDisplay

_GRID = "The grid"


def sweep(
    recipe: RecipeName,
    name: Annotated[
        str,
        typer.Option(
            "--name",
            metavar="NAME",
            help="Name the sweep (required). Its trials are NAME-1, NAME-2 and so on.",
        ),
    ],
    pod: PodOption = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B,C",
            help="Try each of these YAML values for a recipe key. May be repeated, and the last key "
            "changes fastest. It wins over --set.",
            rich_help_panel=_GRID,
        ),
    ] = None,
    seeds: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Train each point with N values of train.seed, counting up from the recipe's.",
            rich_help_panel=_GRID,
        ),
    ] = None,
    overrides: Overrides = None,
    detach: Detach = False,
    as_json: StatusAsJson = False,
    storage: Storage = None,
    platform: PlatformChoice = None,
    cpu_devices: CpuDevices = None,
    hardware: Hardware = None,
    variables: Variables = None,
    max_restarts: MaxRestarts = None,
    hang_timeout: HangTimeout = None,
    on_finish: Finish = None,
    recreate: Recreate = False,
    fallback_zones: FallbackZones = None,
    webhook: Webhook = None,
    notify: Notify = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Queue one run for each point of a grid.

    Every trial is checked before any is queued, and a sweep has at most 128. The command follows them unless
    you detach, and exits with 1 if any failed.

    The sweep's name then stands for all its runs in other commands. `profile` and `attach --run` take the one
    that is running, and `branch`, `generate`, `pull --run` and model.from need a single run.

    Examples:
        podctl sweep my.yml --name lr --grid optimizer.learning_rate=1e-4,3e-4
        podctl sweep my.yml --name size --grid model.layers=4,8 --seeds 3 --detach
    """
    from podctl import shipped
    from podctl.cli.following import start_and_follow
    from podctl.runs.jobs.catalog import new_trainer_job
    from podctl.runs.jobs.launch import Options
    from podctl.runs.origins import open_recipe
    from podctl.runs.supervisor.launch import sweep as launch_sweep
    from podctl.runs.sweeps import trials_of

    options = Options(
        storage=storage,
        ask_storage=ask_storage,
        hardware=hardware,
        platform=platform and platform.value,
        cpu_devices=cpu_devices or 0,
        variables=variables or (),
        policy=policy_of(recreate, fallback_zones, max_restarts, hang_timeout, on_finish),
        hooks=given(webhook=webhook, notify=notify),
    )
    path = shipped.find_recipe(recipe)
    trials = trials_of(open_recipe(path, overrides or ()), grid or (), seeds)

    def start(progress: "LaunchDisplay") -> "Started":
        for number, trial in enumerate(trials, 1):
            progress.say(f"{name}-{number}: {trial.label}")
        jobs = [new_trainer_job(path, trial.draft) for trial in trials]
        return launch_sweep(jobs, pod_ref(pod, zone, project), name, options, progress)

    start_and_follow(start, detach=detach, as_json=as_json)


def branch(
    parent: Annotated[
        str, run_argument("RUN[@STEP]", "The parent's name or folder, and a saved step. Default: its newest.")
    ],
    name: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NEW", help="Name the new run. Default: the parent's name and the time."
        ),
    ] = None,
    pod: Annotated[str | None, pod_option("Train on this pod. Default: the parent's.")] = None,
    overrides: Overrides = None,
    detach: Detach = False,
    queue: Queue = False,
    as_json: StatusAsJson = False,
    platform: PlatformChoice = None,
    cpu_devices: CpuDevices = None,
    variables: Variables = None,
    max_restarts: MaxRestarts = None,
    hang_timeout: HangTimeout = None,
    on_finish: Finish = None,
    recreate: Recreate = False,
    fallback_zones: FallbackZones = None,
    webhook: Webhook = None,
    notify: Notify = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Continue from a checkpoint as a new run.

    The branch takes the parent's weights, optimizer state, data position and step. It uses today's version of
    your code and local data, and the parent's tokenizer. The parent is left alone, and may still be training.

    --set may change all that a resume may, and also data.sources, data.epochs and data.held_out. A source
    starts from its beginning if it is new, or if its files or filters changed. Otherwise it goes on with the
    text that the parent had not trained on. With an edited transform or chat template, or a smaller held-out
    fraction, it repeats up to a shuffle window of that text. A branch may not hold out text that its parent
    trained on.

    Examples:
        podctl branch first@2000 --name cool --set optimizer.schedule=wsd
    """
    from podctl.cli.following import start_and_follow
    from podctl.runs.branches import branching
    from podctl.runs.jobs.launch import Options
    from podctl.runs.supervisor.launch import launch

    asked = Options(
        overrides=overrides or (),
        is_queued=queue,
        platform=platform and platform.value,
        cpu_devices=cpu_devices or 0,
        variables=variables or (),
        policy=policy_of(recreate, fallback_zones, max_restarts, hang_timeout, on_finish),
        hooks=given(webhook=webhook, notify=notify),
    )
    named = pod_ref(pod, zone, project) if pod else None

    def start(progress: "LaunchDisplay") -> "Started":
        with branching(parent, named, asked) as (job, target, options):
            return launch(job, target, name, options, progress)

    start_and_follow(start, detach=detach or queue, as_json=as_json)
