"""Answer the questions of `plan`. The estimate chooses what to try, and the compiler decides."""

import bisect
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from podctl.deploy.hardware import sections_for
from podctl.deploy.progress import OperationProgress
from podctl.deploy.vocabulary import known_vocabulary
from podctl.notices import notify
from podctl.planning.report import ByCompute, Largest, Plan, changes_between, describe
from podctl.planning.sizes import size_series
from podctl.pods.pod import Pod
from trainer.spec.accelerators import Accelerator, parse_accelerator
from trainer.spec.errors import RequestError, WorkError
from trainer.spec.estimates.costs import model_flops
from trainer.spec.estimates.memory import estimate_memory
from trainer.spec.estimates.strategies import (
    AUTO,
    SAFE_SHARE,
    Devices,
    cheapest,
    check_has_mesh,
    meshes,
    resolve,
    smallest,
    strategies_within,
)
from trainer.spec.estimates.workload import OwnSizes, Workload
from trainer.spec.recipe.effect import check_effect
from trainer.spec.recipe.loader import RecipeDraft, ResolvedRecipe
from trainer.spec.recipe.parts import NamedFiles

if TYPE_CHECKING:  # This loads the SSH libraries, which an estimate does not need.
    from podctl.planning.compiler import Compiler

_MAX_COMPILES = 4  # per search
_SECONDS_IN_A_DAY = 86_400


@dataclass(frozen=True)
class Budget:
    tokens: float | None  # None means the tokens of the recipe's steps.
    days: float


@dataclass(frozen=True)
class Planner:
    requested: Workload
    compiler: "Compiler | None"  # With None, only estimates are used.
    on_accelerator: Callable[[Accelerator], Workload]  # resolves the recipe for another TPU type
    mfu: float

    def plan(self) -> Plan:
        work = resolve(self.requested)
        plan = self._assess(work)
        if not plan.fits:
            own_mesh = [work.changed(AUTO | {"mesh": work.recipe.mesh})]
            plan.proposals = self._proposals([own_mesh, _any_mesh(work)], _lowered_budget(work, plan))
        return plan

    def fit(self) -> Plan:
        on_meshes, budget = meshes(self.requested.changed(AUTO)), self._budget(self.requested)
        if fitting := self._cheapest_to_fit(on_meshes, budget):
            return fitting
        plan = self._assess(smallest(on_meshes))
        if not plan.fits:
            plan.proposals = self._proposals([], budget)
        return plan

    def largest(self, compute: Budget | None) -> Plan:
        models = size_series(self.requested)
        by_compute = _largest_by_compute(self.requested, models, compute, self.mfu) if compute else None

        def choose(budget: float) -> Workload | None:
            # Go down from the widest model whose float32 weights alone fit. A binary search would
            # fail, because some widths suit no mesh.
            most = budget * self.requested.accelerator.devices / 4
            candidates = models[: bisect.bisect(models, most, key=lambda candidate: candidate.parameters)]
            for dim in sorted({candidate.recipe.model.dim for candidate in candidates}, reverse=True):
                of_one_width = [candidate for candidate in candidates if candidate.recipe.model.dim == dim]
                if deepest := _deepest(of_one_width, budget):
                    return deepest
            return None

        plan = self._first_to_fit(choose, self._budget(self.requested))
        if plan is None:
            raise WorkError(
                f"No model was found that fits a {self.requested.accelerator.name} with these rows.",
                hint="Make train.batch_size a multiple of the devices, or shorten data.sequence_length.",
            )
        if by_compute and by_compute.parameters < plan.parameters:
            model = next(candidate for candidate in models if candidate.parameters == by_compute.parameters)
            model = model.changed({"train.steps": math.ceil(by_compute.tokens / model.tokens)})
            by_compute.plan = self._cheapest_to_fit(_any_mesh(model), self._budget(model))
        parameters = min(plan.parameters, by_compute.parameters) if by_compute else plan.parameters
        plan.largest = Largest(
            parameters=parameters,
            limited_by="memory" if parameters == plan.parameters else "compute",
            parameters_by_memory=plan.parameters,
            by_compute=by_compute,
        )
        return plan

    def _assess(self, work: Workload) -> Plan:
        compiled = self.compiler.compile(work) if self.compiler else None
        if work.accelerator == self.requested.accelerator:
            return describe(work, compiled, self.requested, self.mfu)
        plan = describe(work, compiled, self.on_accelerator(work.accelerator), self.mfu)
        plan.changes = ["--accelerator", work.accelerator.name, *plan.changes]
        return plan

    def _budget(self, work: Workload) -> float:
        is_checked = self.compiler and self.compiler.has_libtpu
        return work.accelerator.usable_hbm_bytes * (1 if is_checked else SAFE_SHARE)

    def _first_to_fit(self, choose: Callable[[float], Workload | None], budget: float) -> Plan | None:
        """Assess what `choose` picks for `budget` bytes, and retry with less while that does not fit."""
        for _ in range(_MAX_COMPILES):
            if (work := choose(budget)) is None:
                break
            if (plan := self._assess(work)).fits:
                return plan
            budget = _lowered_budget(work, plan)
        return None

    def _cheapest_to_fit(self, on_meshes: list[Workload], budget: float) -> Plan | None:
        return self._first_to_fit(functools.partial(cheapest, on_meshes), budget)

    def _proposals(self, groups_of_meshes: list[list[Workload]], budget: float) -> list[Plan]:
        """Propose a plan from the first group that has one. Otherwise propose Adafactor and a larger pod."""
        budget = min(budget, self._budget(self.requested))
        optimizer, accelerator = self.requested.recipe.optimizer, self.requested.accelerator
        proposals = []
        try:
            for on_meshes in groups_of_meshes:
                if plan := self._cheapest_to_fit(on_meshes, budget):
                    return [plan]
            if optimizer.name != "adafactor" and not optimizer.factory:
                work = self.requested.changed({"optimizer.name": "adafactor"})
                if plan := self._cheapest_to_fit(_any_mesh(work), budget):
                    proposals.append(plan)
            for chips in (size for size in accelerator.family.topologies if size > accelerator.chips):
                work = self.on_accelerator(replace(accelerator, chips=chips))
                if plan := self._cheapest_to_fit(_any_mesh(work), self._budget(work)):
                    return [*proposals, plan]
        except WorkError as error:
            notify(f"A change could not be checked. {error.message}")
        return proposals


def _any_mesh(work: Workload) -> list[Workload]:
    """List the recipe on each mesh that suits it, with remat and accumulation left to the search."""
    with contextlib.suppress(RequestError):
        return meshes(work.changed(AUTO))
    return []


def _lowered_budget(work: Workload, refused: Plan) -> float:
    """Return a lower budget for the next try, scaled by how far the refused plan was over the limit."""
    share = refused.hbm_limit_bytes / refused.hbm_bytes_per_device
    return estimate_memory(work).total * min(share, 0.95)


def _deepest(of_one_width: list[Workload], budget: float) -> Workload | None:
    on_meshes = _any_mesh(of_one_width[0])

    def on_each_mesh(candidate: Workload) -> Iterator[Workload]:
        return (work.changed({"model.layers": candidate.recipe.model.layers}) for work in on_meshes)

    def is_too_deep(candidate: Workload) -> bool:
        return not any(strategies_within(on_each_mesh(candidate), budget))

    if is_too_deep(of_one_width[0]):
        return None
    first_too_deep = bisect.bisect(of_one_width, False, key=is_too_deep)
    return cheapest(on_each_mesh(of_one_width[first_too_deep - 1]), budget)


def _largest_by_compute(requested: Workload, models: list[Workload], budget: Budget, mfu: float) -> ByCompute:
    tokens = budget.tokens or float(requested.recipe.train.steps * requested.tokens)
    flops = requested.accelerator.peak_flops * requested.slices * mfu * budget.days * _SECONDS_IN_A_DAY
    affordable = [model for model in models if model_flops(model) / model.tokens * tokens <= flops]
    if not affordable:
        raise RequestError(
            f"Even a model of {models[0].parameters:,} parameters needs more than {budget.days:g} days for "
            f"{tokens:.3g} tokens on a {requested.accelerator.name}.",
            hint="Raise --days, or lower --tokens.",
        )
    best = affordable[-1]
    return ByCompute(
        changes=changes_between(requested, best),
        parameters=best.parameters,
        active_parameters=best.active_parameters,
        tokens=tokens,
        days=budget.days,
        mfu=mfu,
    )


def make_planner(
    draft: RecipeDraft,
    name: str | None,
    slices: int | None,
    pod: Pod | None,
    compiler: "Compiler | None",
    *,
    keeps_mesh: bool,
    may_install: bool,
    mfu: float,
    progress: OperationProgress,
) -> Planner:
    if name is None and pod and pod.settings.accelerator:
        name, slices = pod.settings.accelerator, slices or pod.slices
    name = draft.resolve().recipe.accelerator if name is None else name
    if name is None:
        raise RequestError("The recipe names no accelerator.", hint="Pass one, such as --accelerator v3-128.")
    accelerator = parse_accelerator(name)
    if compiler and compiler.has_libtpu and not accelerator.topology:
        usual = (Accelerator(accelerator.family, chips).name for chips in accelerator.family.topologies)
        raise RequestError(
            f"A {accelerator.name} has no usual topology to compile for.",
            hint=f"Pass --no-compiler or --quick, or use one of: {', '.join(usual)}.",
        )
    resolved = draft.resolve(sections_for(accelerator.name))
    check_effect([draft], sections_for(accelerator.name))
    for remark in resolved.remarks:
        notify(remark)
    if resolved.stage and not draft.stage:
        notify(f"This is the first stage, {resolved.stage}. --stage names another.")
    if keeps_mesh:
        # This refuses a mesh that does not suit the pod, before anything is installed or fetched.
        check_has_mesh(
            resolved.recipe, Devices("tpu", accelerator.devices * (slices or 1), accelerator, slices or 1)
        )
    vocab_size = _vocabulary(resolved, compiler, may_install, progress)
    user_sizes = OwnSizes()
    if functions := resolved.recipe.own_code:
        from podctl.planning.compiler import Site, own_sizes

        code = NamedFiles(resolved.places, functions=functions, requirements=resolved.recipe.requirements)
        site = compiler.site if compiler else Site(pod, may_install=may_install)
        user_sizes = own_sizes(code, resolved.recipe.to_settings(), vocab_size, site, progress)
        compiler = replace(compiler, code=code) if compiler else None

    def on_accelerator(other: Accelerator) -> Workload:
        recipe = draft.resolve(sections_for(other.name)).recipe
        return Workload(
            recipe, recipe.model.vocab_size or vocab_size, other, slices or 1, own_sizes=user_sizes
        )

    return Planner(on_accelerator(accelerator), compiler, on_accelerator, mfu)


def _vocabulary(
    resolved: ResolvedRecipe, compiler: "Compiler | None", may_install: bool, progress: OperationProgress
) -> int:
    recipe = resolved.recipe
    reads_again = compiler and not (compiler.use_cache or recipe.model.vocab_size)
    if not reads_again and (known := known_vocabulary(recipe)):
        return known
    from podctl.planning.compiler import Site, load_vocabulary

    site = compiler.site if compiler else Site(None, may_install=may_install)
    return load_vocabulary(resolved, site, progress)
