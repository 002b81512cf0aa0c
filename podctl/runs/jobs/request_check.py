"""Have worker 0 make the trainer's own checks before the start, so that a refusal leaves no run behind."""

import json
import math
import weakref
from collections.abc import Mapping
from typing import Any

from podctl.deploy.launched_files import STAGED_ROOT
from podctl.deploy.stage import Staged
from podctl.remote.agents.fleet import Fleet
from podctl.remote.worker.protocol import calls
from trainer.spec.errors import RequestError
from trainer.spec.recipe.schema import Recipe

# From the name of a check in `trainer.operations.check_request` to all that it depends on.
Checks = dict[str, str]

# The trials of a sweep mostly differ in settings that no check depends on.
_passed: weakref.WeakKeyDictionary[Fleet, set[tuple[str, str]]] = weakref.WeakKeyDictionary()


def checks_of(recipe: Recipe) -> Checks:
    """Only those that could fail for this recipe, from the quickest to the slowest."""
    settings, sources = recipe.to_settings(), list(recipe.data.sources_by_key.values())
    is_built_in = (
        recipe.tokenizer == "bytes" and len(sources) == 1 and sources[0].builtin and not sources[0].transform
    )
    of_data = [
        settings[key] for key in ("task", "data", "tokenizer", "chat_template", "chat_template_kwargs")
    ]
    of_step = [settings["model"], recipe.optimizer.options, recipe.train.options, bool(recipe.eval)]
    subjects = {
        "reward": recipe.reward_function,
        "data": not is_built_in and [*of_data, recipe.model.vocab_size],
        "code": recipe.own_code and [*recipe.own_code.values(), *of_step],
        "tasks": settings["eval"],
    }
    return {name: json.dumps([subject, recipe.requirements]) for name, subject in subjects.items() if subject}


def check_request(
    checks: Checks, request: Mapping[str, Any], fleet: Fleet, staged: Staged, variables: Mapping[str, str]
) -> None:
    """Raises the refusal, if there is one. `variables` are the user's."""
    passed = _passed.setdefault(fleet, set())
    if not (names := [name for name, subject in checks.items() if (name, subject) not in passed]):
        return
    own = {
        "PODCTL_REQUEST": json.dumps(
            {**request, "checks": names, "staged_root": f"{staged.bundle_folder}/{STAGED_ROOT}"}
        ),
        "PYTHONPATH": ":".join(filter(None, [staged.bundle_folder, variables.get("PYTHONPATH")])),
        "PYTHONUTF8": "1",
        # Opening a TPU would take it from a run, or hang.
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
        "JAX_NUM_CPU_DEVICES": str(math.prod(request["mesh"].values()) if "code" in names else 1),
    }
    command = [staged.python, "-P", "-m", "trainer.operations.check_request"]
    answer = fleet.call_on([0], calls.output_of, command=command, variables={**variables, **own})
    # With no answer, nothing is known against the request, and the trainer makes these checks again.
    if refusal := json.loads((answer.values.get(0) or "null").splitlines()[-1]):
        raise RequestError(refusal[0], hint=refusal[1])
    passed.update(checks.items())
