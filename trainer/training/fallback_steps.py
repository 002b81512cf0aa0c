"""A run's programs, each of which is compiled again with the released kernel sizes if it must be."""

from typing import Any

from jax.stages import Compiled

from trainer.kernels.fallback import Fallback
from trainer.runtime.compile_cache import Lower
from trainer.training.step import StepFunctions


class StepsWithFallback(StepFunctions):
    def __init__(self, fallback: Fallback, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._fallback, self._first_sizes = fallback, fallback.sizes

    def _compiled(self, name: str, lower: Lower) -> Compiled:
        def at_present_sizes() -> Compiled:
            if (sizes := self._fallback.sizes) != self._first_sizes:
                self._traced_step = None
            # The compile cache finds a program by its name, without tracing it.
            return StepFunctions._compiled(self, f"{name} with {sizes}", lower)

        return self._fallback.attempt("Compiling", at_present_sizes)
