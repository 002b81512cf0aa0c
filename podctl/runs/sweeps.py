"""Expand `--grid` and `--seeds` into the trials of a sweep."""

import collections
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from podctl.runs.supervisor.attempts import MAX_WAITING
from trainer.spec.errors import RequestError
from trainer.spec.recipe.loader import RecipeDraft
from trainer.spec.recipe.yaml_file import flow_yaml, parse_yaml

MAX_TRIALS = MAX_WAITING
_SEED = "train.seed"
_EXAMPLE = "For example: --grid optimizer.learning_rate=1e-4,3e-4"


class Trial(NamedTuple):
    label: str
    draft: RecipeDraft


def trials_of(draft: RecipeDraft, grid: Sequence[str], seeds: int | None) -> list[Trial]:
    """The last axis changes fastest, and the seed faster still."""
    axes: dict[str, Sequence[Any]] = {}
    for key, values in map(_axis, grid):
        if key in axes or (key == _SEED and seeds):
            raise RequestError(
                f"--grid {key}: the sweep has this key twice.", hint="Give all its values in one place."
            )
        axes[key] = values
    if not axes and not seeds:
        raise RequestError("A sweep needs --grid or --seeds.", hint=_EXAMPLE)
    if (count := math.prod(map(len, axes.values())) * (seeds or 1)) > MAX_TRIALS:
        raise RequestError(
            f"The sweep has {count:,} trials, which is past the limit of {MAX_TRIALS}.",
            hint="Leave out some values or seeds, or split it.",
        )
    trials = []
    for chosen in itertools.product(*axes.values()):
        settings = [f"{key}={flow_yaml(value)}" for key, value in zip(axes, chosen, strict=True)]
        point = draft.with_overrides(settings, "--grid")
        # The recipe's own seed may depend on the pod's hardware section and on `model.from`.
        for offset in range(seeds or 1):
            label = ", ".join([*settings, *([f"seed {offset + 1} of {seeds}"] if seeds else [])])
            trials.append(Trial(label, replace(point, seed_offset=offset)))
    return trials


def _axis(text: str) -> tuple[str, list[Any]]:
    """The values are read as one YAML list, so that a comma within brackets or quotes splits nothing."""
    key, equals, listed = text.partition("=")
    values = parse_yaml(f"[{listed}]", f"--grid {key}").value if equals and key.strip() else None
    if not values or not isinstance(values, list):
        raise RequestError(f"--grid {text:.200}: expected KEY=A,B,C.", hint=_EXAMPLE)
    for value, count in collections.Counter(map(flow_yaml, values)).items():
        if count > 1:
            raise RequestError(
                f"--grid {key}: the value {value:.60} comes twice.", hint="To repeat a trial, use --seeds."
            )
    return key.strip(), values
