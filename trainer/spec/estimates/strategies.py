"""Choose the mesh, remat policy and accumulation that a recipe leaves to `auto`.

`plan`, the launch and every worker of the trainer make this one search, which depends only on its arguments.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self, TypeVar, get_args

from trainer.spec.accelerators import Accelerator, family_of
from trainer.spec.errors import RequestError
from trainer.spec.estimates.activations import Activations
from trainer.spec.estimates.costs import roofline
from trainer.spec.estimates.memory import estimate_memory, update_bytes
from trainer.spec.estimates.traffic import estimate_traffic
from trainer.spec.estimates.workload import StepWork, Workload
from trainer.spec.parallelism.mesh import AXES, ROW_AXES, WEIGHT_AXES, Shape, mesh_shape, size_of
from trainer.spec.recipe.model import Remat
from trainer.spec.recipe.step import Mesh, StepSpec

R = TypeVar("R", bound=StepSpec)

# `work.changed(AUTO)` leaves all three keys to the search.
AUTO: dict[str, Any] = {"mesh": None, "model.remat": "auto", "train.accumulation": None}
SAFE_SHARE = 0.87  # Use this share of a device's memory, in case the estimate is 15% low.
TILE_ROWS = 16  # the rows of bfloat16 in a TPU's vector register

_MIN_CONTEXT_SHARD = 128  # the smallest block of the attention kernel
# The roofline assumes that every matmul runs at peak speed, but one with fewer tokens than this does not.
_MIN_TOKENS_AT_PEAK = 1024
# It also assumes that compute and transfers overlap perfectly, so this share of the shorter ones is added.
_EXPOSED_SHARE = 0.2
# A layer's compute waits for the collectives of these axes, so each doubling must gain this much.
_BLOCKING_AXES, _BLOCKING_PENALTY = ("context", "tensor"), 0.03
_CLOSE = 0.02  # Costs that differ by less than this share count as equal.
# A CPU's or a GPU's memory is unknown, and no compile refuses a step that is too large for it.
_SPARE_BYTES = 256 << 20


class Strategy(NamedTuple):
    mesh: Shape
    remat: Remat
    accumulation: int

    @classmethod
    def of(cls, work: Workload) -> Self:
        return cls(work.mesh, work.recipe.model.remat, work.recipe.train.accumulation)

    def applied_to(self, recipe: R) -> R:
        model = recipe.model.model_copy(update={"remat": self.remat})
        train = recipe.train.model_copy(update={"accumulation": self.accumulation})
        return recipe.model_copy(update={"model": model, "train": train, "mesh": Mesh(**self.mesh)})


class Devices(NamedTuple):
    """The devices of a whole pod."""

    platform: str
    total: int
    accelerator: Accelerator | None = None  # the type of one slice, if it is a known TPU
    slices: int = 1

    @classmethod
    def like(cls, device: Any, total: int, slices: int = 1) -> Self:
        """Describe `total` devices of the kind of this JAX device, which may be abstract."""
        family = family_of(device.device_kind) if device.platform == "tpu" else None
        if not family or total // slices % family.devices_per_chip:
            return cls(device.platform, total, None, slices)
        chips = total // slices // family.devices_per_chip
        return cls(device.platform, total, Accelerator(family, chips), slices)

    @property
    def name(self) -> str:
        if self.accelerator:
            return f"{self.slices} x {self.accelerator.name}"
        return f"{self.total} x {self.platform}"


def choose(work: StepWork, devices: Devices) -> Strategy:
    """Return the strategy of a fresh run. Raise `RequestError` if no mesh suits the devices."""
    recipe, accelerator = work.recipe, devices.accelerator
    if accelerator:
        on_pod = Workload(recipe, work.vocab_size, accelerator, devices.slices, own_sizes=work.own_sizes)
        return Strategy.of(resolve(on_pod))
    mesh = mesh_shape(recipe, devices.total, devices.slices)
    sizes, policies = Activations(work, mesh, devices.platform), _policies(recipe)

    def kept(remat: Remat) -> float:
        return recipe.model.layers * sizes.saved_per_layer(remat) + sizes.kept_logits(remat)

    remat = next(remat for remat in policies if kept(remat) <= kept(policies[-1]) + _SPARE_BYTES)
    return Strategy(mesh, remat, recipe.train.accumulation)


def check_has_mesh(recipe: StepSpec, devices: Devices) -> None:
    """Raise `RequestError` if no mesh suits the devices, which is known before the vocabulary is."""
    if devices.accelerator:
        meshes(Workload(recipe, 1, devices.accelerator, devices.slices))
    else:
        mesh_shape(recipe, devices.total, devices.slices)


def resolved_on(recipe: R, vocab_size: int, mesh: Shape, device: Any) -> R:
    """Return the recipe with no key left to `auto`, for a mesh of JAX devices that is already built."""
    if recipe.model.given_remat != "auto" and recipe.train.given_accumulation:
        return recipe
    work = StepWork(recipe, vocab_size).changed({"mesh": Mesh(**mesh)})
    return choose(work, Devices.like(device, size_of(mesh, AXES))).applied_to(recipe)


def leaner(strategy: Strategy, asked: StepSpec, *, has_backward_pass: bool = True) -> Strategy | None:
    """Return what to try after a program ran out of memory, if the `asked` recipe leaves a choice.

    The mesh stays, since the state may already be on it.
    """
    policies = _policies(asked)
    if has_backward_pass and strategy.remat in policies[:-1]:
        return strategy._replace(remat=policies[policies.index(strategy.remat) + 1])
    counts = [count for count in _accumulations(asked, strategy.mesh) if count > strategy.accumulation]
    return strategy._replace(accumulation=counts[0]) if counts and _may_accumulate(asked) else None


def resolve(work: Workload) -> Workload:
    """Return `work` with no key left to `auto`. If nothing fits, it has the smallest estimate.

    Raise `RequestError` if no mesh suits the pod.
    """
    on_meshes = meshes(work if _may_accumulate(work.recipe) else work.changed({"train.accumulation": 1}))
    return cheapest(on_meshes, SAFE_SHARE * work.accelerator.usable_hbm_bytes) or smallest(on_meshes)


def meshes(work: Workload) -> list[Workload]:
    """List the recipe on its own mesh, or with `auto` on each that suits it. Raise if there is none."""
    suitable = []
    for shape in [] if work.recipe.mesh else _shapes(work.recipe, work.devices):
        with contextlib.suppress(RequestError):
            if (candidate := work.changed({"mesh": Mesh(**shape)})).mesh:
                suitable.append(candidate)
    return suitable or [work.changed({"mesh": Mesh(**work.mesh)})]


def strategies_within(on_meshes: Iterable[Workload], budget: float) -> Iterator[Workload]:
    """Yield each mesh and policy, with the least accumulation whose estimate fits in `budget` bytes."""
    for work in on_meshes:
        if estimate_memory(work).state > budget:
            continue
        counts = _accumulations(work.recipe, work.mesh)
        # A policy that keeps more needs at least the accumulation of one that keeps less.
        for remat in reversed(_policies(work.recipe)):
            while counts and estimate_memory(candidate := _with(work, remat, counts[0])).total > budget:
                del counts[0]
            if counts:
                yield candidate


def cheapest(on_meshes: Iterable[Workload], budget: float) -> Workload | None:
    """Return the fastest strategy that fits in `budget` bytes, or one nearly as fast on a simpler mesh."""
    costs = [(_cost(work), work) for work in strategies_within(on_meshes, budget)]
    limit = (1 + _CLOSE) * min((cost for cost, _ in costs), default=0)

    def preference(candidate: tuple[float, Workload]) -> tuple[float, ...]:
        cost, work = candidate
        axes = sum(size > 1 for size in work.mesh.values())
        return cost > limit, axes, cost, get_args(Remat).index(work.recipe.model.remat)

    return min(costs, key=preference)[1] if costs else None


def smallest(on_meshes: Iterable[Workload]) -> Workload:
    """Return the strategy that needs the least memory."""
    candidates = (
        _with(work, _policies(work.recipe)[-1], count)
        for work in on_meshes
        for count in _accumulations(work.recipe, work.mesh)
    )
    return min(candidates, key=lambda work: estimate_memory(work).total)


def _with(work: Workload, remat: Remat, accumulation: int) -> Workload:
    return work.changed({"model.remat": remat, "train.accumulation": accumulation})


def _policies(recipe: StepSpec) -> list[Remat]:
    """List the policies that the recipe allows, from the least recomputation to the most."""
    if recipe.model.given_remat != "auto":
        return [recipe.model.remat]
    return [remat for remat in get_args(Remat) if remat != "none" or not recipe.model.layer]


def _may_accumulate(recipe: StepSpec) -> bool:
    """Accumulation that may change results is only for the user to give, though `plan` may propose it."""
    return bool(recipe.train.given_accumulation) or not (recipe.model.capacity_factor or recipe.train.loss)


def _accumulations(recipe: StepSpec, mesh: Shape) -> list[int]:
    """List the numbers of microbatches that the recipe allows, in ascending order."""
    if recipe.train.given_accumulation:
        return [recipe.train.accumulation]
    return _divisors(recipe.train.batch_size // size_of(mesh, ROW_AXES))


def _shapes(recipe: StepSpec, devices: int) -> Iterator[Shape]:
    """Yield the meshes that `auto` considers, with the simplest first. `mesh_shape` may still refuse one."""
    model, length = recipe.model, recipe.data.sequence_length
    splits_rows = not (model.layer or model.capacity_factor)
    for tensor in _divisors(math.gcd(devices, model.heads)) if splits_rows else [1]:
        for context in _divisors(devices // tensor) if splits_rows else [1]:
            if context > 1 and length % (context * _MIN_CONTEXT_SHARD):
                continue
            if tensor > 1 and model.ffn_dim < tensor * TILE_ROWS:
                continue
            rows = devices // (tensor * context)
            for expert in _divisors(math.gcd(rows, model.experts or 1)):
                for data in _divisors(rows // expert):
                    sizes = data, rows // (expert * data), expert, context, tensor
                    shape = dict(zip(AXES, sizes, strict=True))
                    if size_of(shape, WEIGHT_AXES) <= max(model.dim // TILE_ROWS, 1):
                        yield shape


def _cost(work: Workload) -> float:
    """Return the time bound, with penalties for what the bound leaves out."""
    seconds = roofline(work, estimate_traffic(work))
    seconds["compute"] *= max(_MIN_TOKENS_AT_PEAK / work.device_tokens, 1)
    bound = max(seconds.values())
    exposed = _EXPOSED_SHARE * (sum(seconds.values()) - bound)
    doublings = size_of(work.mesh, _BLOCKING_AXES).bit_length() - 1
    # Nothing hides the update, which every replica repeats.
    family = work.accelerator.family
    update = update_bytes(work) * family.devices_per_chip / (family.hbm_gb_per_second * 1e9)
    return (bound + exposed + update) * (1 + _BLOCKING_PENALTY * doublings)


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
