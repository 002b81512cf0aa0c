"""Launch new runs: one, the stages of a recipe, or the trials of a sweep."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from podctl.deploy.hardware import choose_hardware, sections_for
from podctl.deploy.progress import Progress
from podctl.home import check_name
from podctl.pods.pod import Pod
from podctl.pods.reference import PodRef
from podctl.pods.registry import use_pod
from podctl.runs.jobs.job import NewJob
from podctl.runs.jobs.launch import LaunchContext, Options
from podctl.runs.records.presence import Preparation
from podctl.runs.records.record import Run, default_run_name, readable_runs, run_names
from podctl.runs.supervisor.attempts import NextAttempt, StartedRuns, Starter, connected, resolve_options
from podctl.runs.supervisor.preparing import Announcer, preparing
from podctl.runs.supervisor.supervisor import Supervisor
from trainer.spec.errors import RequestError

if TYPE_CHECKING:  # Launching the user's own program must not import the recipe's schema.
    from trainer.spec.recipe.loader import RecipeDraft


def launch(new: NewJob, named: PodRef, name: str | None, options: Options, progress: Progress) -> StartedRuns:
    """Name the run before resolving the pod, so that `podctl stop` can cancel the launch from then on."""
    with _naming(name, new.source, progress) as (name, announcer):
        return _launch_all({name: new}, name, named, options, announcer)


def sweep(
    trials: Sequence[NewJob], named: PodRef, name: str, options: Options, progress: Progress
) -> StartedRuns:
    with _naming(name, trials[0].source, progress) as (name, announcer):
        jobs = {f"{name}-{number}": job for number, job in enumerate(trials, 1)}
        _check_free(list(jobs))
        return _launch_all(jobs, name, named, dataclasses.replace(options, is_queued=True), announcer)


def _launch_all(
    jobs: Mapping[str, NewJob], name: str, named: PodRef, options: Options, announcer: Announcer
) -> StartedRuns:
    pod = use_pod(named)
    announcer.name_pod(pod.name)
    places: dict[str, str] = {}
    exports: dict[str, str] = {}

    def attempt_of(run: Run, new: NewJob, chosen: Options, after: Run | None = None) -> NextAttempt:
        run.sweep = None if name in jobs else name
        context = LaunchContext(
            run, pod, resolve_options(run, pod, new.job, chosen), announcer, places, exports
        )
        return NextAttempt(new.launch(context), context, after=after)

    # Build these before connecting, so that a mistake is reported without waiting for the pod.
    unsplit = {key: attempt_of(Run.new(key), new, options) for key, new in jobs.items()}
    with connected(pod, name, announcer) as starter:
        starter.places = places
        attempts = []
        _check_overrides([new.draft for new in jobs.values() if new.draft], pod, starter, options)
        for key, new in jobs.items():
            stages = new.stages(_sections(pod, starter, options)) if new.stages else {}
            _check_free([f"{key}-{stage}" for stage in stages])
            if not stages:
                attempts.append(unsplit[key])
            before = None
            for number, (stage, job) in enumerate(stages.items(), 1):
                run = Run.new(f"{key}-{stage}")
                run.staged_as, run.follows = key, before.name if before else None
                attempts.append(attempt_of(run, job, _for_stage(options, number, len(stages)), before))
                before = run
        starter.start_all(attempts)
    first, *rest = (attempt.context.run for attempt in attempts)
    return StartedRuns([Supervisor(first, starter.fleet), *map(Supervisor, rest)], pod, options.variables)


def _check_overrides(drafts: "list[RecipeDraft]", pod: Pod, starter: Starter, options: Options) -> None:
    """What a key does may depend on the recipe's hardware section, and so on the pod."""
    if not (drafts and drafts[0].overrides):
        return
    from trainer.spec.recipe.effect import check_effect
    from trainer.spec.recipe.overlays import value_at

    check_effect(drafts, _sections(pod, starter, options))
    for overlay in drafts[0].overrides if options.storage else ():
        if value_at(overlay.settings, ("checkpoint", "dir")) not in (None, options.storage):
            raise RequestError(
                f"{overlay.label} has no effect: --storage replaces it.", hint="Remove one of them."
            )


def _sections(pod: Pod, starter: Starter, options: Options) -> list[str]:
    if options.hardware:
        return sections_for(options.hardware)
    return choose_hardware(pod, starter.facts, options.platform, options.cpu_devices or 1).section_names


def _for_stage(options: Options, number: int, count: int) -> Options:
    """Stages after the first wait in the queue, and only the last one may delete the pod."""
    policy = {key: value for key, value in options.policy.items() if key != "on_finish" or number == count}
    return dataclasses.replace(options, policy=policy, is_queued=options.is_queued or number > 1)


def _check_free(names: Sequence[str]) -> None:
    runs = set(run_names())
    groups = {group for run in readable_runs() for group in (run.sweep, run.staged_as)} if names else set()
    for name in names:
        if check_name(name, "run") in runs | groups:
            raise RequestError(
                f"There is already a run named '{name}'."
                if name in runs
                else f"'{name}' already stands for some runs.",
                hint=f"Choose another --name, or `podctl resume {name}`.",
            )


@contextlib.contextmanager
def _naming(name: str | None, source: Path, progress: Progress) -> Iterator[tuple[str, Announcer]]:
    if name is None:
        name = default_run_name(source, lambda name: Preparation.of(name) is not None)
    _check_free([name])
    with preparing(name, "-", progress) as announcer:
        yield name, announcer
