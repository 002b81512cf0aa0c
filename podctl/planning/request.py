"""From what the user typed to a planner: which pod, which hardware sections, which vocabulary."""

from dataclasses import replace
from typing import TYPE_CHECKING

from podctl.deploy.hardware import sections_for
from podctl.deploy.vocabulary import known_vocabulary
from podctl.notices import notify
from podctl.planning.planner import Planner
from podctl.pods.pod import Pod
from trainer.spec.accelerators import Accelerator, parse_accelerator
from trainer.spec.errors import RequestError
from trainer.spec.estimates.workload import OwnSizes, Workload
from trainer.spec.parallelism.mesh import mesh_shape
from trainer.spec.recipe.effect import check_effect
from trainer.spec.recipe.loader import RecipeDraft, ResolvedRecipe

# An estimate does not wait for the SSH libraries.
if TYPE_CHECKING:
    from podctl.deploy.progress import Progress
    from podctl.planning.compiler import Compiler


def make_planner(
    draft: RecipeDraft,
    name: str | None,
    slices: int | None,
    pod: Pod | None,
    compiler: "Compiler | None",
    *,
    keeps_mesh: bool,
    mfu: float,
    progress: "Progress",
) -> Planner:
    if name is None and pod and pod.settings.accelerator:
        name, slices = pod.settings.accelerator, slices or pod.slices
    name = draft.resolve().recipe.accelerator if name is None else name
    if name is None:
        raise RequestError("The recipe names no accelerator.", hint="Pass one, such as --accelerator v3-128.")
    accelerator = parse_accelerator(name)
    if compiler:
        _check_has_topology(accelerator)
    resolved = draft.resolve(sections_for(accelerator.name))
    check_effect([draft], sections_for(accelerator.name))
    for remark in resolved.remarks:
        notify(remark)
    if resolved.stage and not draft.stage:
        notify(f"This is the first stage, {resolved.stage}. --stage names another.")
    if keeps_mesh:
        # Refuses a mesh that does not suit the pod, before anything is installed or fetched.
        mesh_shape(resolved.recipe, accelerator.devices * (slices or 1), slices or 1)
    vocab_size, own = _vocabulary(resolved, compiler, progress), OwnSizes()
    if resolved.recipe.own_code:
        from podctl.planning.own_code import code_of, own_sizes

        own = own_sizes(resolved, vocab_size, pod, progress)
        compiler = compiler and replace(compiler, code=code_of(resolved))

    def on_accelerator(other: Accelerator) -> Workload:
        recipe = draft.resolve(sections_for(other.name)).recipe
        return Workload(recipe, recipe.model.vocab_size or vocab_size, other, slices or 1, own=own)

    return Planner(on_accelerator(accelerator), compiler, on_accelerator, mfu)


def _check_has_topology(accelerator: Accelerator) -> None:
    if not accelerator.topology:
        usual = (Accelerator(accelerator.family, chips).name for chips in accelerator.family.topologies)
        raise RequestError(
            f"A {accelerator.name} has no usual topology to compile for.",
            hint=f"Pass --quick for an estimate, or use one of: {', '.join(usual)}.",
        )


def _vocabulary(resolved: ResolvedRecipe, compiler: "Compiler | None", progress: "Progress") -> int:
    recipe = resolved.recipe
    reads_again = compiler and not (compiler.use_cache or recipe.model.vocab_size)
    if not reads_again and (known := known_vocabulary(recipe)):
        return known
    from podctl.planning.compiler import load_vocabulary

    return load_vocabulary(
        resolved, compiler.pod if compiler else None, progress, "tpu" if compiler else None
    )
