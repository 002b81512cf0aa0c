"""Compile a run's programs, and retry with less memory if one does not fit."""

from dataclasses import replace
from typing import NamedTuple

import jax
from jax.stages import Compiled

from trainer.runtime.hardware import first_line, is_out_of_device_memory
from trainer.spec.errors import FinalError
from trainer.spec.estimates.strategies import leaner
from trainer.training.prepare import PreparedRun, emit_start
from trainer.training.report import Reporter
from trainer.training.rollouts import Rollouts

_TRAINING, _EVALUATION, _SAMPLING = "The train step", "The held-out evaluation", "Sampling"
_FIT_HINT = "`podctl plan RECIPE --accelerator NAME --fit` finds settings that do."
_SAMPLING_HINT = "Lower train.batch_size or rl.group_size. Neither remat nor accumulation makes it smaller."


class Programs(NamedTuple):
    run: PreparedRun  # with the strategy that fitted
    train_step: Compiled
    evaluate: Compiled | None
    rollouts: Rollouts | None


def compile_programs(run: PreparedRun, report: Reporter) -> Programs:
    """All processes take the same path, because `Fallback` raises any one's lack of memory on all."""
    while True:
        functions, recipe, rollouts = run.functions, run.recipe, None
        try:
            subject = _TRAINING
            train_step = functions.compile_train_step()
            subject = _EVALUATION
            evaluate = functions.compile_evaluation() if run.held_out else None
            subject = _SAMPLING
            if recipe.has_rollouts:
                rollouts = Rollouts(
                    functions,
                    recipe,
                    run.pipeline.tokenizer,
                    run.placement,
                    run.reward_function,
                    report.heartbeat,
                )
            return Programs(run, train_step, evaluate, rollouts)
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_device_memory(error):
                raise
            run = _with_less_memory(run, subject, first_line(error), report)


def _with_less_memory(run: PreparedRun, subject: str, reason: str, report: Reporter) -> PreparedRun:
    tried = run.strategy
    fault = (
        f"{subject} does not fit in a device's memory with remat {tried.remat} and accumulation "
        f"{tried.accumulation}"
    )
    if subject == _SAMPLING:
        raise FinalError(
            f"{subject} does not fit in a device's memory: {reason}", hint=_SAMPLING_HINT
        ) from None
    if not (strategy := leaner(tried, run.recipe, has_backward_pass=subject == _TRAINING)):
        raise FinalError(f"{fault}: {reason}", hint=_FIT_HINT) from None
    change = (
        f"remat {strategy.remat}"
        if strategy.remat != tried.remat
        else f"accumulation {strategy.accumulation}"
    )
    report.warn(f"{fault}, so all workers take {change}: {reason}")
    run = replace(run, strategy=strategy, functions=run.functions_for(strategy))
    emit_start(run, report)
    report.phase("compiling")  # Each compile gets the whole time that the heartbeat allows for one.
    return run
