"""Answer the questions of `plan`. The estimate chooses what to try, and the compiler decides."""

import bisect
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
from podctl.planning.strategies import cheapest, meshes, size_series, strategies_within
from podctl.pods.pod import Pod
from trainer.spec.accelerators import Accelerator, parse_accelerator
from trainer.spec.errors import RequestError, WorkError
from trainer.spec.estimates.costs import model_flops
from trainer.spec.estimates.memory import estimate_memory
from trainer.spec.estimates.workload import OwnSizes, Workload
from trainer.spec.parallelism.mesh import mesh_shape
from trainer.spec.recipe.effect import check_effect
from trainer.spec.recipe.loader import RecipeDraft, ResolvedRecipe
from trainer.spec.recipe.parts import NamedFiles

if TYPE_CHECKING:  # An estimate does not wait for the SSH libraries.
    from podctl.planning.compiler import Compiler

_MAX_COMPILES = 4  # for one question
_UNCHECKED_SHARE = 0.87  # of the limit: what is left if the estimate is 15% too low
_SECONDS_IN_A_DAY = 86_400

# From the bytes that the estimate may reach to the best thing to try, if anything is left.
Choice = Callable[[float], Workload | None]


@dataclass(frozen=True)
class Budget:
    tokens: float | None  # None: those of the recipe's steps
    days: float


@dataclass(frozen=True)
class Planner:
    asked: Workload
    compiler: "Compiler | None"  # None: estimates alone
    on_accelerator: Callable[[Accelerator], Workload]  # the recipe with that pod's hardware sections
    mfu: float

    def plan(self) -> Plan:
        plan = self._assess(self.asked)
        if not plan.fits:
            own_mesh = [self.asked.changed({"train.accumulation": 1})]
            budget = _lowered(self.asked, plan)
            plan.proposals = self._proposals([own_mesh, list(meshes(self.asked))], budget)
        return plan

    def fit(self) -> Plan:
        on_meshes, budget = list(meshes(self.asked)), self._budget(self.asked)
        if fitting := self._first_to_fit(functools.partial(cheapest, on_meshes), budget):
            return fitting
        # The recipe's own mesh may not suit this pod at all. If none does, assessing it says why.
        plan = self._assess(min(on_meshes, key=lambda work: estimate_memory(work).total, default=self.asked))
        if not plan.fits:
            plan.proposals = self._proposals([], budget)
        return plan

    def largest(self, compute: Budget | None) -> Plan:
        models = size_series(self.asked)
        by_compute = _largest_by_compute(self.asked, models, compute, self.mfu) if compute else None

        def choose(budget: float) -> Workload | None:
            # From the widest whose float32 weights alone fit.
            # Halving would be misled by a width that suits no mesh.
            most = budget * self.asked.accelerator.devices / 4
            candidates = models[: bisect.bisect(models, most, key=lambda candidate: candidate.parameters)]
            for dim in sorted({candidate.recipe.model.dim for candidate in candidates}, reverse=True):
                if found := _deepest(
                    [candidate for candidate in candidates if candidate.recipe.model.dim == dim], budget
                ):
                    return found
            return None

        plan = self._first_to_fit(choose, self._budget(self.asked))
        if plan is None:
            raise WorkError(
                f"No model was found that fits a {self.asked.accelerator.name} with these rows.",
                hint="Make train.batch_size a multiple of the devices, or shorten data.sequence_length.",
            )
        if by_compute and by_compute.parameters < plan.parameters:
            model = next(each for each in models if each.parameters == by_compute.parameters)
            model = model.changed({"train.steps": math.ceil(by_compute.tokens / model.tokens)})
            by_compute.plan = self._first_to_fit(
                functools.partial(cheapest, list(meshes(model))), self._budget(model)
            )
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
        same_pod = work.accelerator == self.asked.accelerator
        plan = describe(
            work, compiled, self.asked if same_pod else self.on_accelerator(work.accelerator), self.mfu
        )
        if not same_pod:
            plan.changes[:0] = ["--accelerator", work.accelerator.name]
        return plan

    def _budget(self, work: Workload) -> float:
        return work.accelerator.usable_hbm_bytes * (1 if self.compiler else _UNCHECKED_SHARE)

    def _first_to_fit(self, choose: Choice, budget: float) -> Plan | None:
        for _ in range(_MAX_COMPILES):
            if (work := choose(budget)) is None:
                break
            if (plan := self._assess(work)).fits:
                return plan
            budget = _lowered(work, plan)
        return None

    def _proposals(self, groups_of_meshes: list[list[Workload]], budget: float) -> list[Plan]:
        """The first group that has a strategy which fits. Failing that, changes that cost the user more."""
        budget, found = min(budget, self._budget(self.asked)), []

        def attempt(on_meshes: list[Workload], budget: float) -> bool:
            if plan := self._first_to_fit(functools.partial(cheapest, on_meshes), budget):
                found.append(plan)
            return plan is not None

        try:
            if any(attempt(on_meshes, budget) for on_meshes in groups_of_meshes):
                return found
            if (optimizer := self.asked.recipe.optimizer).name != "adafactor" and not optimizer.factory:
                attempt(list(meshes(self.asked.changed({"optimizer.name": "adafactor"}))), budget)
            any(attempt(list(meshes(work)), self._budget(work)) for work in self._on_larger_pods())
        except WorkError as error:
            notify(f"A change could not be checked. {error.message}")
        return found

    def _on_larger_pods(self) -> Iterator[Workload]:
        own = self.asked.accelerator
        return (self.on_accelerator(replace(own, chips=n)) for n in own.family.topologies if n > own.chips)


def _lowered(work: Workload, refused: Plan) -> float:
    """The budget that the estimate must keep to, now that it is known how far off it was."""
    share = refused.hbm_limit_bytes / refused.hbm_bytes_per_device
    return estimate_memory(work).total * min(share, 0.95)


def _deepest(of_one_width: list[Workload], budget: float) -> Workload | None:
    on_meshes = list(meshes(of_one_width[0]))

    def on_each_mesh(candidate: Workload) -> Iterator[Workload]:
        return (work.changed({"model.layers": candidate.recipe.model.layers}) for work in on_meshes)

    def is_too_deep(candidate: Workload) -> bool:
        return not any(strategies_within(on_each_mesh(candidate), budget))

    if is_too_deep(of_one_width[0]):
        return None
    return cheapest(
        on_each_mesh(of_one_width[bisect.bisect(of_one_width, False, key=is_too_deep) - 1]), budget
    )


def _largest_by_compute(asked: Workload, models: list[Workload], budget: Budget, mfu: float) -> ByCompute:
    tokens = budget.tokens or float(asked.recipe.train.steps * asked.tokens)
    flops = asked.accelerator.peak_flops * asked.slices * mfu * budget.days * _SECONDS_IN_A_DAY
    affordable = [
        candidate for candidate in models if model_flops(candidate) / candidate.tokens * tokens <= flops
    ]
    if not affordable:
        raise RequestError(
            f"Even a model of {models[0].parameters:,} parameters needs more than {budget.days:g} days for "
            f"{tokens:.3g} tokens on a {asked.accelerator.name}.",
            hint="Raise --days, or lower --tokens.",
        )
    best = affordable[-1]
    return ByCompute(
        changes=changes_between(asked, best),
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
    mfu: float,
    progress: OperationProgress,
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
    if functions := resolved.recipe.own_code:
        from podctl.planning.compiler import own_sizes

        code = NamedFiles(resolved.places, functions=functions, requirements=resolved.recipe.requirements)
        own = own_sizes(code, resolved.recipe.to_settings(), vocab_size, pod, progress)
        compiler = compiler and replace(compiler, code=code)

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


def _vocabulary(resolved: ResolvedRecipe, compiler: "Compiler | None", progress: OperationProgress) -> int:
    recipe = resolved.recipe
    reads_again = compiler and not (compiler.use_cache or recipe.model.vocab_size)
    if not reads_again and (known := known_vocabulary(recipe)):
        return known
    from podctl.planning.compiler import load_vocabulary

    return load_vocabulary(
        resolved, compiler.pod if compiler else None, progress, "tpu" if compiler else None
    )
