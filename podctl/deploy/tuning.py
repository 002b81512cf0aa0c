"""Store the result of `bench --tune` for a kind of pod, and choose a launch's kernel sizes and XLA flags.

The flags are the user's own, or else a tuning's, or else the generation's defaults. They are never mixed,
because no mix was tried. A run does not record its tuning. Each attempt takes the newest one that is older
than the run's first attempt.
"""

import hashlib
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from podctl.deploy.environment import TRAINER_PYTHONS, Environment, pinned_versions
from podctl.deploy.hardware import Hardware
from podctl.deploy.xla_flags import default_flags, flags_variable
from podctl.home import home
from podctl.stored import Stored
from trainer.spec.errors import RequestError, UserError, counted
from trainer.spec.kernel_sizes import SIZES_VARIABLE, parse_sizes

_FLAG = re.compile(r"--xla_\w+=\w+", re.ASCII)


class Candidate(BaseModel):
    subject: Literal["attention", "grouped_matmul", "flags"]
    """What was tried: one kernel's block sizes, or a set of XLA flags."""
    name: str
    """A short description of the candidate."""
    setting: str
    """The kernel sizes, or all the flags that were on."""
    outcome: Literal["passed", "wrong", "refused", "died"]
    """`wrong` failed the numerical check, `refused` could not be compiled or run, and `died` ended its
    process or timed out."""
    cause: str | None = None
    """Why it was refused or died, if podctl recognizes the cause, such as `VMEM` or `unknown flag`. The
    worker's own message is only printed, because it may contain an address."""
    error: float | None = None
    """The largest relative error of any check on any worker. Null if it is not finite, or nothing ran."""
    seconds: float | None = None
    """The candidate's time on the slowest worker. Null if nothing ran."""
    is_kept: bool = False
    """Whether launches will use this candidate."""


class Tuning(Stored):
    """`podctl bench --tune --json` prints the tuning, which is also saved when the trials fail.

    The saved file, `$PODCTL_HOME/tunings/KIND/TIME.json`, has the same fields. It is meant for bug
    reports, so it holds no secret, address or path, and no name of a pod, host or user. `--json` adds one
    field:

    - `file`: The path of the saved file.
    """

    FIX = "Delete it, or run `podctl bench --tune` again."

    kind: str
    """The kind of pod: its accelerator and slices, such as `v6e-16x2`, or its devices, such as `cpu-4`."""
    made: float
    """When the tuning finished."""
    compiler: str
    """A hash of the workers' Python version and the pinned versions of JAX, jaxlib and libtpu."""
    versions: dict[str, str]
    """The version of podctl, and those of Python, JAX, jaxlib and (on a TPU) libtpu on worker 0."""
    kernel_sizes: str | None
    """The kernel sizes that were kept. Null if the pod failed a check; no launch then uses this tuning."""
    flags: list[str]
    """The XLA flags that were kept."""
    trials: list[Candidate]
    """Every candidate, in the order tried."""
    bench: dict[str, Any] | None
    """The fields of `bench` except `pod`, measured with those sizes and no flags. Null if that failed."""

    @property
    def path(self) -> Path:
        return _folder(self.kind) / time.strftime("%Y%m%d-%H%M%S.json", time.gmtime(self.made))

    def is_valid(self) -> bool:
        try:
            parse_sizes(self.kernel_sizes or "", None)
        except RequestError:
            return False
        tried = [candidate.setting.split() for candidate in self.trials if candidate.outcome == "passed"]
        return all(map(_FLAG.fullmatch, self.flags)) and self.flags in [[], *tried]


def kind_of(hardware: Hardware) -> str:
    if not hardware.accelerator:
        return f"{hardware.platform}-{hardware.devices}"
    return hardware.accelerator.name + (f"x{hardware.slices}" if hardware.slices > 1 else "")


def compiler_digest(python_version: str) -> str:
    """Identify the compiler, since another may crash on the same flags. Python's version picks the pin."""
    pins = [python_version, *map(pinned_versions, ("jax", "jaxlib", "libtpu"))]
    return hashlib.sha256(repr(pins).encode()).hexdigest()[:12]


class ChosenSettings(NamedTuple):
    """What podctl adds to the trainer's environment. Neither has a variable that the user set."""

    kernel_sizes: dict[str, str]
    xla_flags: dict[str, str]  # The runners drop these if the compiler refuses them.


def choose_settings(
    hardware: Hardware,
    environment: Environment,
    user_variables: Mapping[str, str],
    run_began: float | None,
    refused_flags: str | None,
    say: Callable[[str], None],
) -> ChosenSettings:
    """Choose the settings of an attempt. `refused_flags` are those that an earlier attempt had to drop."""
    path, tuning = _newest_tuning(hardware, [environment.python_version], run_began, say)
    variable, flags = flags_variable(hardware.platform), tuning.flags if tuning else default_flags(hardware)
    described = count_flags(flags)
    if variable in user_variables:
        flags, described = [], f"your own {variable}"
    elif " ".join(flags) == refused_flags:
        flags, described = [], "no XLA flags, since this run could not start with them before"
    kernel_sizes = {}
    if tuning and tuning.kernel_sizes:
        sizes = f"your own {SIZES_VARIABLE}"
        if SIZES_VARIABLE not in user_variables:
            kernel_sizes[SIZES_VARIABLE], sizes = tuning.kernel_sizes, f"kernel sizes {tuning.kernel_sizes}"
        say(f"Tuned for {tuning.kind}, by {path}: {sizes}; {described}.")
    elif flags:
        say(f"Using the {described} that a {kind_of(hardware)} has by default. For none: --env {variable}=")
    elif default_flags(hardware):
        say(f"Using {described}.")
    return ChosenSettings(kernel_sizes, {variable: " ".join(flags)} if flags else {})


def flags_for_plan(hardware: Hardware) -> list[str]:
    """Return the flags that podctl would choose for a new run, on workers with any Python."""
    if flags_variable(hardware.platform) in os.environ:
        return []
    _, tuning = _newest_tuning(hardware, TRAINER_PYTHONS, None, lambda _: None)
    return tuning.flags if tuning else default_flags(hardware)


def _newest_tuning(
    hardware: Hardware, pythons: Sequence[str], run_began: float | None, say: Callable[[str], None]
) -> tuple[Path, Tuning] | tuple[None, None]:
    """Return the newest tuning for the compiler of one of these Pythons that is older than the run."""
    kind = kind_of(hardware)
    tunings = _usable_tunings(kind, say)
    earlier = [path for path in tunings if run_began is None or tunings[path].made <= run_began]
    if fitting := [path for path in earlier if tunings[path].compiler in map(compiler_digest, pythons)]:
        path = max(fitting, key=lambda path: tunings[path].made)
        return path, tunings[path]
    if earlier:
        say(f"The tuning of {kind} is off: it was for another JAX or libtpu. Run `podctl bench --tune`.")
    elif tunings:
        say(f"The tuning of {kind} was made after this run began, so the run goes on without it.")
    return None, None


def count_flags(flags: list[str]) -> str:
    return counted(len(flags), "XLA flag") if flags else "no XLA flags"


def _usable_tunings(kind: str, say: Callable[[str], None]) -> dict[Path, Tuning]:
    tunings = {}
    for path in sorted(_folder(kind).glob("[!.]*.json")):
        try:
            tuning = Tuning.load(path)
        except UserError as error:
            say(f"warning: {error.with_hint}")
        except OSError as error:
            say(f"warning: Cannot read {path}: {error.strerror}.")
        else:
            if tuning and tuning.kind == kind and tuning.kernel_sizes:
                tunings[path] = tuning
    return tunings


def _folder(kind: str) -> Path:
    return home() / "tunings" / kind
