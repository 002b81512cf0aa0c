"""Settle what is done about faults and at the end, and whom to tell."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from podctl.pods.reference import PodRef, check_places
from podctl.runs.jobs.job import DEFAULT_RESTARTS, Job
from podctl.runs.records.record import Policy, Run
from podctl.stored import Stored
from trainer.spec.errors import RequestError

_OF_ONE_POD = {"on_finish", "fallback_zones", "recreate"}


class Hooks(Stored):
    """Kept apart from the record and never uploaded, because either may hold a secret."""

    FIX = "Delete it, and give --webhook or --notify again."

    webhook: str | None = None
    notify: str | None = None

    @classmethod
    def of(cls, run: Run, given: Mapping[str, str] | None = None) -> "Hooks":
        """An empty value takes a hook away."""
        hooks = (cls.load(_hooks_path(run)) if run.attempts else None) or cls()
        hooks = hooks.model_copy(update={name: value or None for name, value in (given or {}).items()})
        if hooks.webhook and not re.fullmatch(r"https?://[!-~]+", hooks.webhook):
            raise RequestError("The webhook is not an address.", hint="It starts with https:// or http://.")
        return hooks

    def keep(self, run: Run) -> None:
        if self.webhook or self.notify or _hooks_path(run).exists():
            self.save(_hooks_path(run))


def change_hooks(run: Run, given: Mapping[str, str]) -> None:
    Hooks.of(run, given).keep(run)


def add_missing_hooks(run: Run, given: Mapping[str, str]) -> None:
    """A run that was opened from its storage comes with none."""
    own = Hooks.of(run)
    change_hooks(run, {name: value for name, value in given.items() if not getattr(own, name)})


def _hooks_path(run: Run) -> Path:
    return run.folder / "hooks.json"


def settle_policy(run: Run, pod: PodRef, job: Job, given: Mapping[str, Any]) -> Policy:
    """A resume keeps the last attempt's, but for what was said of another pod."""
    fields: dict[str, Any] = {"max_restarts": job.default_restarts}
    if run.attempts and run.latest.policy:
        fields = run.latest.policy.model_dump(exclude=set() if run.latest.is_on(pod) else _OF_ONE_POD)
    if given.get("heartbeat_seconds"):
        job.check_heartbeat()
        if not fields.get("heartbeat_seconds"):  # Whoever asks for hangs to be found wants them fixed.
            fields["max_restarts"] = fields["max_restarts"] or DEFAULT_RESTARTS
    policy = Policy.model_validate(fields | dict(given))
    for zone in policy.fallback_zones:
        check_places(zone, None)
    asked = {
        "--on-finish delete": policy.on_finish == "delete",
        "--fallback-zones": policy.fallback_zones,
        "--recreate": policy.recreate,
    }
    if not pod.is_in_cloud and (flag := next(filter(asked.get, asked), None)):
        raise RequestError(f"{flag} is for Cloud TPU pods, and {pod.name} is not one.")
    return policy
