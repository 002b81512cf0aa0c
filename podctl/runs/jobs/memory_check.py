"""`plan --quick`, as a check before a launch on TPUs."""

from podctl.deploy.vocabulary import ASSUMED_VOCABULARY, known_vocabulary
from trainer.spec.accelerators import Accelerator
from trainer.spec.errors import RequestError
from trainer.spec.estimates.memory import estimate_memory
from trainer.spec.estimates.workload import Workload
from trainer.spec.recipe.schema import Recipe


def check_memory(recipe: Recipe, accelerator: Accelerator, slices: int) -> str:
    """Returns what to tell the user. Refuses only what cannot fit however wrong the estimate is."""
    known, limit = known_vocabulary(recipe), accelerator.usable_hbm_bytes
    pod = f"--accelerator {accelerator.name}" + (f" --slices {slices}" if slices > 1 else "")
    advice = f"`podctl plan RECIPE {pod}` asks the compiler, and proposes changes."
    if recipe.model.layer or recipe.optimizer.factory:
        return f"Memory is not estimated for a layer or an optimizer of your own. {advice}"
    state = estimate_memory(Workload(recipe, known or 1, accelerator, slices)).state
    if state > limit:
        raise RequestError(
            f"The model does not fit a {accelerator.name}: its weights and optimizer state alone take "
            f"{state / 2**30:.1f} GiB on each device, which has {limit / 2**30:.1f}.",
            hint=advice,
        )
    total = estimate_memory(Workload(recipe, known or ASSUMED_VOCABULARY, accelerator, slices)).total
    line = f"Memory, by estimate: {total / 2**30:.1f} of {limit / 2**30:.1f} GiB on each device."
    return line if total <= limit else f"{line} Warning: the step will probably not fit. {advice}"
