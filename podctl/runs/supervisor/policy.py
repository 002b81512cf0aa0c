"""Resolve a run's policy for faults and for its end, and keep its notification hooks."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from podctl.pods.reference import PodRef, check_places
from podctl.runs.jobs.job import DEFAULT_RESTARTS, Job
from podctl.runs.records.record import Policy, Run
from podctl.stored import Stored
from trainer.spec.errors import RequestError

_POD_SPECIFIC = {"on_finish", "fallback_zones", "recreate"}


class Hooks(Stored):
    """A run's hooks. They are not in the record and are never uploaded, because they may hold secrets."""

    FIX = "Delete it, and give --webhook or --notify again."

    webhook: str | None = None
    notify: str | None = None

    @classmethod
    def of(cls, run: Run, changes: Mapping[str, str] | None = None) -> "Hooks":
        """Load the run's hooks, and apply `changes`. An empty value removes a hook."""
        hooks = (cls.load(_hooks_path(run)) if run.attempts else None) or cls()
        hooks = hooks.model_copy(update={name: value or None for name, value in (changes or {}).items()})
        if hooks.webhook and not re.fullmatch(r"https?://[!-~]+", hooks.webhook):
            raise RequestError("The webhook is not an address.", hint="It starts with https:// or http://.")
        return hooks

    def keep(self, run: Run) -> None:
        if self.webhook or self.notify or _hooks_path(run).exists():
            self.save(_hooks_path(run))


def change_hooks(run: Run, changes: Mapping[str, str]) -> None:
    Hooks.of(run, changes).keep(run)


def add_missing_hooks(run: Run, defaults: Mapping[str, str]) -> None:
    """Set only the hooks that the run lacks. A run that was imported from its storage has none."""
    hooks = Hooks.of(run)
    change_hooks(run, {name: value for name, value in defaults.items() if not getattr(hooks, name)})


def _hooks_path(run: Run) -> Path:
    return run.folder / "hooks.json"


def resolve_policy(run: Run, pod: PodRef, job: Job, changes: Mapping[str, Any]) -> Policy:
    """A resume keeps the last attempt's policy. On another pod, it drops the pod-specific options."""
    fields: dict[str, Any] = {"max_restarts": job.default_restarts}
    if run.attempts and run.latest.policy:
        fields = run.latest.policy.model_dump(exclude=set() if run.latest.is_on(pod) else _POD_SPECIFIC)
    if changes.get("heartbeat_seconds"):
        job.check_heartbeat()
        if not fields.get("heartbeat_seconds"):  # Asking for hang detection implies restarts.
            fields["max_restarts"] = fields["max_restarts"] or DEFAULT_RESTARTS
    policy = Policy.model_validate(fields | dict(changes))
    for zone in policy.fallback_zones:
        check_places(zone, None)
    cloud_only = {
        "--on-finish delete": policy.on_finish == "delete",
        "--fallback-zones": policy.fallback_zones,
        "--recreate": policy.recreate,
    }
    if not pod.is_in_cloud and (flag := next(filter(cloud_only.get, cloud_only), None)):
        raise RequestError(f"{flag} is for Cloud TPU pods, and {pod.name} is not one.")
    return policy
