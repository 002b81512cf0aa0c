"""What `plan` reports. `docs/planning.md` describes each field."""

from typing import Literal

from pydantic import BaseModel

from trainer.spec.estimates.costs import estimate_traffic, model_flops, performed_flops, roofline
from trainer.spec.estimates.memory import Memory, checkpoint_bytes, estimate_memory
from trainer.spec.estimates.workload import Workload
from trainer.spec.parallelism.mesh import Shape
from trainer.spec.recipe.presets import SIZE_KEYS


class CompileResult(BaseModel):
    """The compiler's answer. Sizes are bytes on one device."""

    fits: bool
    peak: int | None  # None if a refusal names no size
    limit: int
    weights: int
    optimizer: int
    jax: str
    traffic: dict[str, int] | None = None
    pallas_calls: list[str] | None = None
    is_cached: bool = False


class Plan(BaseModel):
    fits: bool
    method: Literal["compiler", "estimate"]
    hbm_bytes_per_device: int
    hbm_limit_bytes: int
    hbm_bytes: dict[str, int]
    accelerator: str
    slices: int
    devices: int
    hosts: int
    mesh: Shape
    remat: str
    accumulation: int
    parameters: int
    active_parameters: int
    vocab_size: int
    tokens_per_step: int
    flops_per_step: int
    flops_per_step_with_remat: int
    collective_bytes_per_step: dict[str, int]
    step_seconds_lower_bound: float
    bound_by: str
    steps: int
    mfu: float  # as assumed
    run_seconds: float
    checkpoint_bytes: int
    kernels: dict[str, str]
    pallas_calls: list[str] | None
    estimated: list[str]
    jax: str | None
    cached: bool
    changes: list[str]
    proposals: list["Plan"] = []
    largest: "Largest | None" = None


class ByCompute(BaseModel):
    parameters: int
    active_parameters: int
    changes: list[str]
    tokens: float
    days: float
    mfu: float
    plan: Plan | None = None  # for this model, if time and not memory is the limit


class Largest(BaseModel):
    parameters: int
    limited_by: Literal["memory", "compute"]
    parameters_by_memory: int
    by_compute: ByCompute | None


def describe(work: Workload, compiled: CompileResult | None, asked: Workload, mfu: float) -> Plan:
    """Whatever the compiler did not say is estimated. `asked` is the user's own recipe."""
    memory, limit = estimate_memory(work), work.accelerator.usable_hbm_bytes
    traffic, estimated = estimate_traffic(work), ["hbm_bytes_per_device", "collective_bytes_per_step"]
    if compiled:
        limit, state = compiled.limit, compiled.weights + compiled.optimizer
        peak = compiled.peak or max(memory.total, limit + 1)
        memory = Memory(compiled.weights, compiled.optimizer, max(peak - state, 0))
        if compiled.peak:
            estimated.remove("hbm_bytes_per_device")
        if compiled.traffic is not None:
            traffic = compiled.traffic
            estimated.remove("collective_bytes_per_step")
    seconds = roofline(work, traffic)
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
        collective_bytes_per_step=traffic,
        step_seconds_lower_bound=max(seconds.values()),
        bound_by=max(seconds, key=seconds.__getitem__),
        steps=work.recipe.train.steps,
        mfu=mfu,
        run_seconds=work.recipe.train.steps
        * model_flops(work)
        / (work.accelerator.peak_flops * work.slices * mfu),
        checkpoint_bytes=checkpoint_bytes(work),
        kernels=work.recipe.model.kernel_names("tpu"),
        pallas_calls=compiled.pallas_calls if compiled else None,
        estimated=estimated,
        jax=compiled.jax if compiled else None,
        cached=bool(compiled and compiled.is_cached),
        changes=changes_between(asked, work),
    )


def changes_between(asked: Workload, work: Workload) -> list[str]:
    """As the arguments to add to the command."""
    keys = [*(f"model.{key}" for key in SIZE_KEYS), "model.remat", "train.accumulation", "optimizer.name"]
    keys.append("train.steps")
    old, new = asked.recipe.model_dump(), work.recipe.model_dump()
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
