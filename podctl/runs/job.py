"""What a launch needs from the thing that it runs: the bundled trainer, or the user's own program."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from podctl.remote.fleet import Fleet
from podctl.runs.record import Program
from podctl.runs.start import Command

Facts = Mapping[int, Any]  # what each agent's `describe` gave


@dataclass(frozen=True)
class Recovery:
    """What makes a resume a watcher's."""

    cause: str
    restarts_spent: int
    check: Callable[[], None]  # raises once it must not go on


@dataclass(frozen=True)
class Options:
    overrides: Sequence[str] = ()
    storage: str | None = None
    platform: str | None = None
    cpu_devices: int = 1
    ask_storage: Callable[[], str | None] = lambda: None
    hardware: str | None = None
    variables: Sequence[str] = ()
    policy: Mapping[str, Any] = field(default_factory=dict)  # the fields of a `Policy` that the user gave
    hooks: Mapping[str, str] = field(default_factory=dict)  # and those of `Hooks`
    recovery: Recovery | None = None


@dataclass(frozen=True)
class Plan:
    commands: Mapping[int, Command]
    settings: dict[str, Any]
    program: Program | None = None
    recorded: Mapping[str, Any] = field(default_factory=dict)  # further fields of the `Attempt`


class Job(Protocol):
    def check(self, fleet: Fleet, facts: Facts) -> None:
        """Before the pod is reserved. Changes nothing."""

    def stage(self, fleet: Fleet, facts: Facts, variables: Mapping[str, str]) -> Plan: ...
