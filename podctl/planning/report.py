"""The result of `plan`. `docs/reference/json.md` is generated from the docstrings here."""

from typing import Literal

from pydantic import BaseModel

from trainer.spec.estimates.costs import model_flops, performed_flops, roofline
from trainer.spec.estimates.memory import Memory, checkpoint_bytes, estimate_memory
from trainer.spec.estimates.traffic import Collective, bytes_by_kind, estimate_traffic
from trainer.spec.estimates.workload import Workload
from trainer.spec.families.family import SIZE_KEYS
from trainer.spec.parallelism.mesh import Shape


class CompileResult(BaseModel):
    """The compiler's answer. Sizes are bytes on one device."""

    fits: bool
    peak: int | None  # It is None if the compiler refused the step without giving a size.
    limit: int
    weights: int
    optimizer: int
    jax: str
    traffic: dict[str, int] | None = None
    pallas_calls: list[str] | None = None
    is_cached: bool = False


class Plan(BaseModel):
    """`podctl plan RECIPE --json` prints one object."""

    fits: bool
    """Whether the train step fits in each device's memory (HBM)."""
    method: Literal["compiler", "estimate"]
    """Whether the verdict comes from the TPU compiler or from podctl's own estimate."""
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
    """The same, plus recomputation (assuming a fused attention backward pass) and Muon's iteration."""
    collective_bytes_per_step: dict[str, int]
    """Bytes that one device sends in a step, by kind of collective, read from the compiled program. Each
    collective is assumed to be a ring, and dispatch to experts to need one round."""
    step_seconds_lower_bound: float
    """The roofline bound: the longest of the compute, memory and network times at their stated peaks. A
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
    """The Pallas kernels in the compiled program. Null if there is no such program."""
    estimated: list[str]
    """Which of `hbm_bytes_per_device` and `collective_bytes_per_step` the compiler did not supply. A step
    that it refuses has no program to read the traffic from."""
    jax: str | None
    """The version of JAX that compiled the step. Null for an estimate."""
    cached: bool
    """Whether the compiler's answer came from the cache of earlier plans."""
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
    limit = compiled.limit if compiled else work.accelerator.usable_hbm_bytes
    traffic = estimate_traffic(work)
    estimated = ["hbm_bytes_per_device", "collective_bytes_per_step"]
    if compiled:
        state = compiled.weights + compiled.optimizer
        peak = compiled.peak or max(memory.total, limit + 1)
        memory = Memory(compiled.weights, compiled.optimizer, max(peak - state, 0))
        if compiled.peak:
            estimated.remove("hbm_bytes_per_device")
        if compiled.traffic is not None:
            traffic = {Collective(kind, ()): size for kind, size in compiled.traffic.items()}
            estimated.remove("collective_bytes_per_step")
    seconds = roofline(work, traffic)
    flops_per_second = work.accelerator.peak_flops * work.slices * mfu
    return Plan(
        fits=compiled.fits if compiled else memory.total <= limit,
        method="compiler" if compiled else "estimate",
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
        parameters=work.parameters,
        active_parameters=work.active_parameters,
        vocab_size=work.vocab_size,
        tokens_per_step=work.tokens,
        flops_per_step=model_flops(work),
        flops_per_step_with_remat=performed_flops(work),
        collective_bytes_per_step=bytes_by_kind(work, traffic),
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
        changes=changes_between(requested, work),
    )


def changes_between(requested: Workload, work: Workload) -> list[str]:
    """Return the `--set` arguments that turn `requested` into `work`."""
    keys = [f"model.{key}" for key in SIZE_KEYS]
    keys += ["model.remat", "train.accumulation", "optimizer.name", "train.steps"]
    old, new = requested.recipe.model_dump(), work.recipe.model_dump()
    settings = [
        f"{section}.{key}={new[section][key]}"
        for section, key in (path.split(".") for path in keys)
        if new[section][key] != old[section][key]
    ]
    if new["mesh"] != old["mesh"]:
        # Mappings merge, so an axis that the recipe sets must be set again.
        before = old["mesh"] or {"fsdp": -1}
        settings += [f"mesh.{axis}={size}" for axis, size in work.mesh.items() if size != before.get(axis, 1)]
    return [word for setting in settings for word in ("--set", setting)]
