import functools
import math
from typing import TYPE_CHECKING, Annotated

import typer

from podctl.cli.options import (
    AsJson,
    Overrides,
    Project,
    RecipeName,
    Stage,
    Zone,
    optional_pod,
    pod_option,
)
from podctl.views import console
from trainer.spec.errors import RequestError

if TYPE_CHECKING:
    from podctl.planning.compiler import Compiler
    from podctl.planning.planner import Budget
    from podctl.planning.report import Plan

_DEFAULT_MFU = 0.4
_search_option = functools.partial(typer.Option, rich_help_panel="Search")
_method_option = functools.partial(typer.Option, rich_help_panel="Method")
_SUFFIXES = {"K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}


def plan(
    recipe: RecipeName,
    accelerator: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Plan for this TPU, such as v6e-16. Default: that of --pod, or else the recipe's.",
        ),
    ] = None,
    slices: Annotated[
        int | None, typer.Option(min=1, max=256, metavar="N", help="Plan for N slices of that size.")
    ] = None,
    overrides: Overrides = None,
    stage: Stage = None,
    quick: Annotated[
        bool, _method_option("--quick", help="Give an estimate at once, without tracing the step.")
    ] = False,
    no_compiler: Annotated[
        bool,
        _method_option(
            "--no-compiler",
            help="Count the step's traffic with JAX alone, in seconds. This installs nothing.",
        ),
    ] = False,
    fit: Annotated[
        bool, _search_option("--fit", help="Find the cheapest mesh, remat and accumulation that fit.")
    ] = False,
    largest: Annotated[
        bool,
        _search_option(
            "--largest", help="Find the largest model with the recipe's proportions that the pod can train."
        ),
    ] = False,
    tokens: Annotated[
        str | None,
        _search_option(
            metavar="N", help="Budget for this many tokens, such as 300B, with --days. Default: the recipe's."
        ),
    ] = None,
    days: Annotated[
        float | None, _search_option(metavar="N", help="Limit --largest to what trains in N days.")
    ] = None,
    mfu: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help=f"Assume this MFU for the total time. Default: {_DEFAULT_MFU}."),
    ] = None,
    timeout: Annotated[
        int, _method_option(min=1, metavar="SECONDS", help="Give up on a compile that takes longer.")
    ] = 1200,
    max_memory: Annotated[
        float | None,
        _method_option(
            metavar="GIB", help="Give up on a compile that needs more memory. Default: 90% of what is free."
        ),
    ] = None,
    no_cache: Annotated[
        bool,
        _method_option(
            "--no-cache", help="Compile again, even if the answer is cached in $PODCTL_HOME/plans."
        ),
    ] = False,
    as_json: AsJson = False,
    pod: Annotated[
        str | None, pod_option("Compile on the CPU of this pod's first worker, with the pod's own JAX.")
    ] = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Say whether a recipe fits a TPU, and what would.

    It compiles the train step with the TPU compiler, which needs no TPU and takes minutes. Where that cannot
    be installed, it says so and does what --no-compiler does: JAX partitions the real step, which gives its
    traffic and the size of its state, and the activations' memory is estimated. Without JAX it gives the
    --quick estimate. It fetches only the tokenizer, never the data, and exits with 1 if the step does not
    fit.

    If it does not fit, plan tries more accumulation or remat, other meshes, Adafactor, and then a larger pod.
    It prints the --set arguments to add. The estimate's proposals leave 13% of the memory free. --fit ranks
    by a roofline model, which no TPU has confirmed.

    Examples:
        podctl plan llama --accelerator v6e-16 --quick
        podctl plan moe --accelerator v6e-256 --no-compiler
        podctl plan llama --accelerator v6e-64 --largest --tokens 300B --days 30
    """
    from podctl import shipped
    from podctl.planning.planner import make_planner
    from podctl.runs.origins import open_recipe
    from podctl.views.plan import advice_lines, plan_view
    from podctl.views.progress import OperationDisplay

    if fit and largest:
        raise RequestError("--fit and --largest are different questions.", hint="Ask one at a time.")
    if quick and no_compiler:
        raise RequestError(
            "--quick and --no-compiler are different methods.",
            hint="--quick only estimates, and --no-compiler partitions the step. Pass one of them.",
        )
    budget = _budget(largest, tokens, days, mfu)
    host_bytes = None if max_memory is None else math.ceil(_positive("--max-memory", max_memory) * 2**30)
    draft = open_recipe(shipped.find_recipe(recipe), overrides or ()).at_stage(stage)
    target = optional_pod(pod, zone, project)

    def answer(compiler: "Compiler | None") -> "Plan":
        planner = make_planner(
            draft,
            accelerator,
            slices,
            target,
            compiler,
            keeps_mesh=not (fit or largest),
            may_install=not no_compiler,
            mfu=mfu or _DEFAULT_MFU,
            progress=display,
        )
        if largest:
            return planner.largest(budget)
        return planner.fit() if fit else planner.plan()

    with OperationDisplay() as display:
        if quick:
            result = answer(None)
        else:
            from podctl.planning.compiler import Compiler, best_available

            compiler = Compiler(
                target,
                timeout,
                host_bytes,
                not no_cache,
                display,
                has_libtpu=not no_compiler,
                may_install=not no_compiler,
            )
            result = best_available(answer, compiler)
    if as_json:
        console.print_json(result.model_dump())
    else:
        console.show(plan_view(result))
        for line in advice_lines(result, was_searched=fit):
            console.say(line)
    raise typer.Exit(0 if result.fits else 1)


def _budget(largest: bool, tokens: str | None, days: float | None, mfu: float | None) -> "Budget | None":
    from podctl.planning.planner import Budget

    if mfu is not None and not 0 < mfu <= 1:
        raise RequestError(
            f"--mfu is {mfu:g}, and should be a share of the peak.", hint="For 40%, write 0.4."
        )
    if tokens is None and days is None:
        return None
    if not largest or days is None:
        raise RequestError(
            "--days goes with --largest, and --tokens with both.",
            hint="For example: --largest --tokens 300B --days 30",
        )
    if tokens is None:
        return Budget(None, _positive("--days", days))
    text = tokens.strip().upper().replace(",", "")
    try:
        count = float(text[:-1]) * _SUFFIXES[text[-1]] if text[-1:] in _SUFFIXES else float(text)
    except ValueError:
        raise RequestError(f"--tokens {tokens} is not a number.", hint="Write 300B, 1.5T or 3e11.") from None
    return Budget(_positive("--tokens", count), _positive("--days", days))


def _positive(option: str, value: float) -> float:
    if not 0 < value < 1e30:
        raise RequestError(f"{option} is {value:g}, and should be a positive number.")
    return value
