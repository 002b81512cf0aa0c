"""The result of `plan`. `docs/reference/json.md` is generated from the docstrings here."""

import contextlib
from collections import Counter
from typing import Any, Literal

from pydantic import BaseModel

from trainer.spec.errors import RequestError
from trainer.spec.estimates.costs import model_flops, performed_flops, roofline
from trainer.spec.estimates.memory import Memory, checkpoint_bytes, estimate_memory
from trainer.spec.estimates.strategies import AUTO, resolve
from trainer.spec.estimates.traffic import (
    Collective,
    Traffic,
    busiest_link_bytes,
    bytes_by_kind,
    estimate_traffic,
)
from trainer.spec.estimates.workload import Workload
from trainer.spec.families.family import SIZE_KEYS
from trainer.spec.parallelism.mesh import Shape


class CompileResult(BaseModel):
    """The answer of the compiler, or of the partitioner. Sizes are bytes on one device."""

    method: Literal["compiler", "partitioned"]
    fits: bool | None = None  # Only the compiler gives this and the next two.
    peak: int | None = None  # It is also None if the compiler refused the step without giving a size.
    limit: int | None = None
    weights: int
    optimizer: int
    jax: str
    traffic: list[tuple[Collective, int]] | None = None
    pallas_calls: list[str] | None = None
    is_cached: bool = False


class Plan(BaseModel):
    """`podctl plan RECIPE --json` prints one object."""

    fits: bool
    """Whether the train step fits in each device's memory (HBM)."""
    method: Literal["compiler", "partitioned", "estimate"]
    """Where the figures come from. `compiler` is the TPU compiler. `partitioned` is the real step, lowered
    for the TPU and partitioned by JAX alone: its traffic, kernels, weights and optimizer are exact, and its
    activations are estimated. `estimate` is podctl's own arithmetic."""
    hbm_bytes_per_device: int
    """The step's peak memory on one device."""
    hbm_limit_bytes: int
    """The memory that the compiler lets a program use on one device."""
    hbm_bytes: dict[str, int]
    """The peak, split into `weights`, `optimizer` and `activations` (all the rest, including gradients)."""
    accelerator: str
    """The TPU type of one slice, such as `v6e-16`."""
    slices: int
    """The number of slices."""
    devices: int
    """JAX devices in all slices together."""
    hosts: int
    """Hosts in all slices together."""
    mesh: Shape
    """The size of each mesh axis."""
    remat: str
    """The rematerialization (activation checkpointing) policy, `model.remat`."""
    accumulation: int
    """Microbatches in each step, `train.accumulation`."""
    automatic: list[str]
    """Which of `mesh`, `model.remat` and `train.accumulation` the recipe leaves to `auto`, so that a run
    would choose the values above by itself."""
    parameters: int
    """The model's parameter count."""
    active_parameters: int
    """The parameters that one token uses, without the experts that it does not choose."""
    vocab_size: int
    """The size of the model's vocabulary."""
    tokens_per_step: int
    """Tokens in a global batch, including padding."""
    flops_per_step: int
    """Model FLOPs of the forward and backward passes on all devices, as MFU counts them. They come from
    the model's shapes, because the compiler counts a loop's body once and a kernel not at all."""
    flops_per_step_with_remat: int
    """The same, plus recomputation (assuming a fused attention backward pass), Muon's iteration, and the
    masked and padded parts of the kernels' blocks and of the logits."""
    collective_bytes_per_step: dict[str, int]
    """Bytes that one device sends in a step, by kind of collective, read from the program. Each
    collective is assumed to be a ring, and dispatch to experts to need one round."""
    collective_bytes_by_axes: dict[str, int]
    """The same bytes, by the mesh axes that each collective spans, such as `fsdp` or `fsdp+expert`."""
    busiest_link_bytes: int
    """Bytes that the busiest link between two chips carries in one direction in a step. They are computed
    from those collectives and from where each mesh axis lies on the torus."""
    step_seconds_lower_bound: float
    """The roofline bound: the longest of the compute, memory and busiest link's times at their peaks. A
    real step is slower. It counts each row as one document, so short documents make attention cheaper than
    this, and it leaves out the network between slices."""
    bound_by: str
    """Which of `compute`, `memory` and `network` sets that bound."""
    steps: int
    """The recipe's `train.steps`."""
    mfu: float
    """The MFU assumed with `--mfu`. It is not a measurement."""
    run_seconds: float
    """The whole run's time at that MFU, without saves, evaluations and restarts."""
    checkpoint_bytes: int
    """The size of one checkpoint before compression: weights, optimizer and frozen models in float32."""
    kernels: dict[str, str]
    """`pallas` or `reference`, for `attention` and, in a model with experts, `grouped_matmul`."""
    pallas_calls: list[str] | None
    """The Pallas kernels in the compiled or partitioned program. Null if there is no such program."""
    estimated: list[str]
    """Which of `hbm_bytes_per_device` and `collective_bytes_per_step` are estimates. A step that the
    compiler refuses has no program to read the traffic from."""
    jax: str | None
    """The version of JAX that compiled or partitioned the step. Null for an estimate."""
    cached: bool
    """Whether the compiled or partitioned figures came from the cache of earlier plans."""
    changes: list[str]
    """The arguments to add to your command to get this plan."""
    proposals: list["Plan"] = []
    """Plans that fit, if this one does not."""
    largest: "Largest | None" = None
    """The result of `--largest`, or null. The other fields then describe the largest model by memory."""


class ByCompute(BaseModel):
    parameters: int
    """The parameter count of the largest model that can be trained in the time."""
    active_parameters: int
    """The parameters that one token uses."""
    changes: list[str]
    """The arguments to add to your command to get this model."""
    tokens: float
    """The training tokens assumed: `--tokens`, or else the recipe's own."""
    days: float
    """The time allowed by `--days`."""
    mfu: float
    """The MFU assumed."""
    plan: Plan | None = None
    """The plan for this model. Null unless compute is the limit and a layout that fits was found."""


class Largest(BaseModel):
    parameters: int
    """The parameter count of the largest model within both limits."""
    limited_by: Literal["memory", "compute"]
    """The tighter of the two limits."""
    parameters_by_memory: int
    """The parameter count of the largest model that fits in memory."""
    by_compute: ByCompute | None
    """The largest model that can be trained in `--days`. Null without that option."""


def describe(work: Workload, compiled: CompileResult | None, requested: Workload, mfu: float) -> Plan:
    """Build the plan of `work`, estimating what the compiler did not supply. `requested` is the user's."""
    memory = estimate_memory(work)
    limit = (compiled and compiled.limit) or work.accelerator.usable_hbm_bytes
    traffic = estimate_traffic(work)
    estimated = ["hbm_bytes_per_device", "collective_bytes_per_step"]
    if compiled:
        state = compiled.weights + compiled.optimizer
        peak = compiled.peak or max(state + memory.activations, limit + 1 if compiled.fits is False else 0)
        memory = Memory(compiled.weights, compiled.optimizer, max(peak - state, 0))
        if compiled.peak:
            estimated.remove("hbm_bytes_per_device")
        if compiled.traffic is not None:
            traffic = dict(compiled.traffic)
            estimated.remove("collective_bytes_per_step")
    seconds = roofline(work, traffic)
    flops_per_second = work.accelerator.peak_flops * work.slices * mfu
    changes = changes_between(requested, work)
    automatic = [
        key
        for key, value in _strategy(requested).items()
        if value == AUTO[key] and not any(argument.startswith(key) for argument in changes)
    ]
    return Plan(
        fits=memory.total <= limit if not compiled or compiled.fits is None else compiled.fits,
        method=compiled.method if compiled else "estimate",
        hbm_bytes_per_device=memory.total,
        hbm_limit_bytes=limit,
        hbm_bytes=memory._asdict(),
        accelerator=work.accelerator.name,
        slices=work.slices,
        devices=work.devices,
        hosts=work.accelerator.hosts * work.slices,
        mesh=work.mesh,
        remat=work.recipe.model.remat,
        accumulation=work.recipe.train.accumulation,
        automatic=automatic,
        parameters=work.parameters,
        active_parameters=work.active_parameters,
        vocab_size=work.vocab_size,
        tokens_per_step=work.tokens,
        flops_per_step=model_flops(work),
        flops_per_step_with_remat=performed_flops(work),
        collective_bytes_per_step=bytes_by_kind(work, traffic),
        collective_bytes_by_axes=_bytes_by_axes(traffic),
        busiest_link_bytes=busiest_link_bytes(work, traffic),
        step_seconds_lower_bound=max(seconds.values()),
        bound_by=max(seconds, key=seconds.__getitem__),
        steps=work.recipe.train.steps,
        mfu=mfu,
        run_seconds=work.recipe.train.steps * model_flops(work) / flops_per_second,
        checkpoint_bytes=checkpoint_bytes(work),
        kernels=work.recipe.model.kernel_names("tpu"),
        pallas_calls=compiled.pallas_calls if compiled else None,
        estimated=estimated,
        jax=compiled.jax if compiled else None,
        cached=bool(compiled and compiled.is_cached),
        changes=changes,
    )


def _bytes_by_axes(traffic: Traffic) -> dict[str, int]:
    sent: Counter[str] = Counter()
    for collective, size in traffic.items():
        sent["+".join(collective.axes) or collective.kind] += size
    return dict(sent.most_common())


def changes_between(requested: Workload, work: Workload) -> list[str]:
    """Return the `--set` arguments that turn `requested` into `work`."""
    keys = [*(f"model.{key}" for key in SIZE_KEYS), "optimizer.name", "train.steps"]
    old, new = requested.recipe.model_dump(), work.recipe.model_dump()
    settings = {
        f"{section}.{key}": new[section][key]
        for section, key in (path.split(".") for path in keys)
        if new[section][key] != old[section][key]
    }
    settings |= _strategy_settings(requested, work)
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def _strategy(work: Workload) -> dict[str, Any]:
    """Return the keys of `AUTO`, as the recipe gives them."""
    model, train = work.recipe.model, work.recipe.train
    return {
        "mesh": work.recipe.mesh,
        "model.remat": model.given_remat,
        "train.accumulation": train.given_accumulation,
    }


def _strategy_settings(requested: Workload, work: Workload) -> dict[str, Any]:
    """Return what to set for the strategy of `work`, which is nothing if the recipe's keys lead to it."""
    given, wanted = _strategy(requested), _strategy(work)
    unchanged = given
    with contextlib.suppress(RequestError):  # The recipe's own mesh may not suit this model or this pod.
        unchanged = _strategy(resolve(work.changed(given)))
    if wanted in (given, unchanged):
        return {}
    settings = {
        key: wanted[key] for key in ("model.remat", "train.accumulation") if wanted[key] != given[key]
    }
    if given["mesh"] and unchanged["mesh"] == wanted["mesh"]:
        return settings
    # Mappings merge, so an axis that the recipe sets must be set again.
    before = given["mesh"].model_dump() if given["mesh"] else {"fsdp": -1}
    return settings | {
        f"mesh.{axis}": size for axis, size in work.mesh.items() if size != before.get(axis, 1)
    }
