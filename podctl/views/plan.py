"""The output of `plan`."""

import shlex
from collections.abc import Iterator

from rich.text import Text

from podctl.planning.report import Largest, Plan
from trainer.spec.errors import counted
from trainer.spec.parallelism.mesh import describe_mesh

_BOUNDS = {"compute": "arithmetic", "memory": "memory bandwidth", "network": "the busiest link"}


def plan_view(plan: Plan) -> Text:
    """Show the plan. With `--days`, show that of the largest model which can be trained in that time."""
    lead = []
    if plan.largest and (by_compute := plan.largest.by_compute):
        size = by_compute if plan.largest.limited_by == "compute" else plan
        terms = f"In {by_compute.days:g} days, at an assumed MFU of {by_compute.mfu:.0%}"
        model = _parameters(size.parameters, size.active_parameters)
        lead = [Text(f"{terms}, this pod can train {model} on {_rounded(by_compute.tokens)} tokens.", "bold")]
        plan = by_compute.plan or plan
    rows = (Text.assemble((f"{label:11}", "bold"), value) for label, value in _rows(plan))
    return Text("\n").join([*lead, _headline(plan), Text(), *rows])


def advice_lines(plan: Plan, *, was_searched: bool) -> Iterator[str]:
    """Yield the advice. It is printed apart from the table, so that its arguments are not wrapped."""
    if plan.largest:
        yield from _largest_lines(plan, plan.largest)
    elif was_searched and plan.fits:
        yield ""
        yield "The cheapest mesh, remat and accumulation that fit:"
        yield f"  {shlex.join(plan.changes) or 'those of the recipe'}"
    elif not plan.fits:
        yield ""
        if was_searched:
            yield "No mesh, remat and accumulation were found that fit. The above are the smallest."
        if not plan.proposals:
            yield "No change was found that fits. Try a smaller model, shorter rows or another generation."
        for proposal in plan.proposals:
            how = "checked with the compiler" if proposal.method == "compiler" else "by the estimate"
            yield f"This fits, at {_share(proposal)} ({how}):"
            yield f"  {shlex.join(proposal.changes)}"


def _headline(plan: Plan) -> Text:
    jax = f"JAX {plan.jax}{', cached' if plan.cached else ''}"
    source = {
        "compiler": f"From the TPU compiler ({jax})",
        "partitioned": f"Memory is an estimate, and traffic is from the partitioned step ({jax})",
        "estimate": "This is an estimate, not a compile",
    }[plan.method]
    verdict = "fits" if plan.fits else "does not fit"
    verdict = verdict.capitalize() if plan.method == "compiler" else f"Probably {verdict}"
    style = "bold green" if plan.fits else "bold red"
    return Text.assemble((verdict, style), f": {_share(plan)} of each device's memory. {source}.")


def _rows(plan: Plan) -> Iterator[tuple[str, str]]:
    def about(field: str) -> str:
        return "about " if field in plan.estimated else ""

    def how(key: str) -> str:
        return " (auto)" if key in plan.automatic else ""

    slices = f"{plan.slices} x " if plan.slices > 1 else ""
    size_of_pod = f"{counted(plan.devices, 'device')} on {counted(plan.hosts, 'host')}"
    yield "Pod", f"{slices}{plan.accelerator}: {size_of_pod}"
    yield "Model", f"{_parameters(plan.parameters, plan.active_parameters)}; vocabulary {plan.vocab_size:,}"
    yield "Mesh", describe_mesh(plan.mesh) + how("mesh")
    accumulation = f"accumulation {plan.accumulation}{how('train.accumulation')}"
    yield "Step", f"{plan.tokens_per_step:,} tokens; remat {plan.remat}{how('model.remat')}; {accumulation}"
    yield "Kernels", ", ".join(f"{job.replace('_', ' ')} {name}" for job, name in plan.kernels.items())
    used = f"{about('hbm_bytes_per_device')}{_gib(plan.hbm_bytes_per_device)}"
    yield "HBM", f"{used} of {_gib(plan.hbm_limit_bytes)} on each device"
    for part, size in plan.hbm_bytes.items():
        yield "", f"{_gib(size):>11}  {part}{' and gradients' if part == 'activations' else ''}"
    yield "FLOPs", f"{plan.flops_per_step:.3g} a step; {plan.flops_per_step_with_remat:.3g} with recomputing"
    traffic = plan.collective_bytes_per_step
    sent = f"{about('collective_bytes_per_step')}{_gib(sum(traffic.values()))}"
    yield "Traffic", f"{sent} a step from each device"
    for kind, size in traffic.items():
        yield "", f"{_gib(size):>11}  {kind}"
    if traffic:
        yield "Links", f"{_gib(plan.busiest_link_bytes)} a step on the busiest one, in one direction"
    yield "Step time", f"at least {plan.step_seconds_lower_bound:.3g} s, set by {_BOUNDS[plan.bound_by]}"
    yield "", "(a lower bound from the roofline, not a measurement)"
    extent = f"{counted(plan.steps, 'step')}, {_rounded(plan.steps * plan.tokens_per_step)} tokens"
    yield "Whole run", f"{_duration(plan.run_seconds)} at an assumed MFU of {plan.mfu:.0%}: {extent}"
    yield "Checkpoint", f"{_gib(plan.checkpoint_bytes)} each"


def _largest_lines(plan: Plan, largest: Largest) -> Iterator[str]:
    yield ""
    by_compute = largest.by_compute
    answers = [("memory", plan.parameters, plan.active_parameters, plan.changes)]
    if by_compute:
        changes = (by_compute.plan or by_compute).changes
        answer = "compute", by_compute.parameters, by_compute.active_parameters, changes
        answers.insert(1 if largest.limited_by == "memory" else 0, answer)
    for limit, parameters, active, changes in answers:
        yield f"Largest by {limit}: {_parameters(parameters, active)}."
        yield f"  {shlex.join(changes)}"
    if by_compute:
        yield f"So {largest.limited_by} is the limit, at {_rounded(largest.parameters)} parameters."
    else:
        yield "Give --days, and --tokens if not the recipe's, to see how large a model there is time for."


def _duration(seconds: float) -> str:
    units = (("days", 86_400, 2), ("hours", 3600, 2), ("minutes", 60, 2), ("seconds", 1, 0))
    return next(f"{seconds / size:,.1f} {unit}" for unit, size, least in units if seconds >= least * size)


def _share(plan: Plan) -> str:
    return f"{plan.hbm_bytes_per_device / plan.hbm_limit_bytes:.0%}"


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 // 10 else f"{size / 2**20:.2f} MiB"


def _parameters(total: int, active: int) -> str:
    return f"{_rounded(total)} parameters" + (f", {_rounded(active)} active" if active < total else "")


def _rounded(number: float) -> str:
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if number >= 0.9995 * size:
            return f"{number / size:.3g}{unit}"
    return f"{number:,.0f}"
