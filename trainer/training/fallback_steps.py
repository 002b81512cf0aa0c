"""A run's programs, each of which is compiled again with the released kernel sizes if it must be."""

from typing import Any

from jax.stages import Compiled

from trainer.kernels.fallback import Fallback
from trainer.training.step import StepFunctions


class StepsWithFallback(StepFunctions):
    def __init__(self, fallback: Fallback, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._fallback, self._first_sizes = fallback, fallback.sizes

    def compile_train_step(self) -> Compiled:
        return self._fallback.attempt("The train step", self._compile_train_step_at_present_sizes)

    def compile_evaluation(self) -> Compiled:
        return self._fallback.attempt("The held-out step", super().compile_evaluation)

    def compile_rollout(self) -> Compiled:
        return self._fallback.attempt("Sampling", super().compile_rollout)

    def _compile_train_step_at_present_sizes(self) -> Compiled:
        if self._fallback.sizes != self._first_sizes:
            self._traced_step = None
        return super().compile_train_step()
