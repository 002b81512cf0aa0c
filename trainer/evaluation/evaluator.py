"""Run a sharded model for process 0, which sends each batch to the other processes.

Only process 0 runs lm-evaluation-harness, which would import PyTorch if it knew of several processes. The
batches of one call have the same shape, so that they compile once. Generation returns to the host after each
token, to look for the task's stop strings.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding

from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.evaluation import programs
from trainer.evaluation.packing import Request, Row, pack, row_fields, target_places
from trainer.kernels.self_check import InferenceCheck
from trainer.models.abstract_model import AbstractModel
from trainer.models.adapters import Weights
from trainer.models.sampling import Sampling
from trainer.runtime.cluster import Cluster
from trainer.runtime.cpu_schedule import donated
from trainer.runtime.hardware import first_line, is_out_of_device_memory
from trainer.sharding import spec_of
from trainer.spec.errors import WorkError
from trainer.spec.parallelism.mesh import ROW_AXES, size_of
from trainer.tasks.encodings.examples import EXAMPLE_FIELDS, prompt_fields

T = TypeVar("T")

# These limits are per device. The first lets matmuls run at full speed, and the second bounds the KV cache.
_TOKENS_SCORED, _TOKENS_CACHED, _MAX_ROWS_GENERATED = 2048, 8192, 16
_PROMPT_MULTIPLE = 16


class Scored(NamedTuple):
    log_probabilities: np.ndarray  # one for each token of the continuation
    is_greedy: bool


class Prompt(NamedTuple):
    ids: list[int]
    seed: int
    stop_texts: list[str]


class Interrupted(Exception):
    """A process was asked to stop. All raise this before the same batch."""


class Evaluator:
    """Every process makes one and calls `run`. Only the `work` of process 0 calls the other methods."""

    def __init__(
        self,
        model: AbstractModel,
        tokenizer: Tokenizer,
        cluster: Cluster,
        on_progress: Callable[[str, int, int], None] = lambda what, done, total: None,
        should_stop: Callable[[], bool] = lambda: False,
        warn: Callable[[str], None] = print,
    ) -> None:
        self._check = InferenceCheck(model.settings, model.kernels, model.mesh.devices.flat[0], cluster, warn)
        self.model, self.tokenizer, self._cluster = model, tokenizer, cluster
        self._on_progress, self._should_stop = on_progress, should_stop
        self._row_devices = size_of(dict(model.mesh.shape), ROW_AXES)
        self._weights: Weights = {}
        self.compiled: dict[Any, jax.stages.Compiled] = {}

    def run(self, weights: Weights, work: Callable[[], T]) -> T | None:
        """Process 0 calls `work`. The others compute their share of its batches, and return None."""
        self._weights = weights
        try:
            if self._cluster.is_leader:
                return self._lead(work)
            self._follow()
            return None
        finally:
            self._weights = {}

    def score(self, requests: Sequence[Request]) -> list[Scored]:
        rows, width = pack(requests, self.model.settings.dim)
        count = self._batch_size(len(rows), _TOKENS_SCORED // width)
        scored: dict[int, Scored] = {}
        for first in range(0, len(rows), count):
            self._on_progress("log-likelihoods", len(scored), len(requests))
            scored |= self.score_rows(rows[first : first + count], count, width)
        return [scored[number] for number in range(len(requests))]

    def rows_at_once(self, most: int | None, width: int) -> int:
        """Return a suitable `count` for `score_rows`."""
        return self._batch_size(most or _TOKENS_SCORED * self._row_devices, _TOKENS_SCORED // width)

    def score_rows(self, rows: list[Row], count: int, width: int) -> dict[int, Scored]:
        """Score the rows as one batch of `count`, and return the results by request number."""
        scores, is_greedy = self._dispatch("score", rows, count, width)
        scored = {
            number: Scored(scores[index, places], bool(is_greedy[index, places].all()))
            for index, row in enumerate(rows)
            for number, places in target_places(row)
        }
        if not all(np.isfinite(result.log_probabilities).all() for result in scored.values()):
            raise WorkError(
                "The model gives a log-likelihood that is not a finite number.",
                hint="If --dtype float32 does not help, the weights are probably damaged.",
            )
        return scored

    def generate(self, prompts: Sequence[Prompt], stop_ids: list[int], sampling: Sampling) -> list[list[int]]:
        """Return each prompt's new tokens, including the one that stopped it."""
        width = -(-max(len(prompt.ids) for prompt in prompts) // _PROMPT_MULTIPLE) * _PROMPT_MULTIPLE
        most = min(_TOKENS_CACHED // (width + sampling.max_tokens), _MAX_ROWS_GENERATED)
        count = self._batch_size(len(prompts), most)
        generated: list[list[int]] = []
        for first in range(0, len(prompts), count):
            notify = functools.partial(self._on_progress, "generations", first, len(prompts))
            batch = prompts[first : first + count]
            generated += self._dispatch("generate", batch, count, width, stop_ids, sampling, on_token=notify)
        return generated

    def _batch_size(self, rows: int, max_per_device: int) -> int:
        """Return the smallest batch size that needs no more batches than the largest would."""
        per_device = -(-rows // self._row_devices)
        batches = -(-per_device // max(max_per_device, 1))
        return -(-per_device // batches) * self._row_devices

    def _lead(self, work: Callable[[], T]) -> T:
        try:
            result = work()
        except Exception as error:
            # After a fault of the devices, the others may still be inside a collective.
            if not isinstance(error, Interrupted | jax.errors.JaxRuntimeError):
                self._cluster.gather((None, False))
            raise
        self._cluster.gather((None, False))
        return result

    def _follow(self) -> None:
        while command := self._share_command(None):
            with contextlib.suppress(WorkError):  # Process 0 got the same error, and reports it.
                self._execute(*command)

    def _dispatch(self, *command: Any, **local: Any) -> Any:
        self._share_command(command)
        return self._execute(*command, **local)

    def _share_command(self, command: Any) -> Any:
        """Use `gather`, which leaves no key on the coordinator, and starts all processes together."""
        gathered = self._cluster.gather((command, self._should_stop()))
        command = gathered[0][0]
        if command and any(stops for _, stops in gathered):
            raise Interrupted
        return command

    def _execute(self, kind: str, *arguments: Any, **local: Any) -> Any:
        methods: dict[str, Callable[..., Any]] = {"score": self._score, "generate": self._generate}
        try:
            return methods[kind](*arguments, **local)
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_device_memory(error):
                raise
            raise WorkError(
                f"The evaluation does not fit in a device's memory: {first_line(error)}",
                hint="Use shorter rows (--length, or eval.length in a recipe), or a larger pod.",
            ) from None

    def _score(self, rows: list[Row], count: int, width: int) -> Any:
        fields = dict[str, np.ndarray]()
        for window in self.model.settings.windows:
            window_fields = row_fields(rows, count, width, window)
            spans = window_fields.pop("spans")
            fields |= window_fields | {programs.spans_field(window): spans}
        most = max(sum(len(ids) for _, continuations, _ in row for ids in continuations) for row in rows)
        arguments = self._weights, self._placed(fields), np.int32(most)
        return jax.device_get(self._call(programs.score_rows, (), arguments, self._sharding()))

    def _generate(
        self,
        prompts: list[Prompt],
        count: int,
        width: int,
        stop_ids: list[int],
        sampling: Sampling,
        on_token: Callable[[], None] = lambda: None,
    ) -> list[list[int]]:
        """Every process sees the same tokens, and so stops at the same one."""
        sampling = Sampling(*sampling)  # JSON has made it a list.
        spare = [Prompt([0], 0, [])] * (count - len(prompts))
        ids, seeds, stop_texts = zip(*prompts, *spare, strict=True)
        fields = np.stack([prompt_fields(prompt, width) for prompt in ids], axis=1)
        rows = {
            "seed": np.array(seeds, np.int32),
            "padding": np.array([width - len(prompt) for prompt in ids], np.int32),
        }
        is_open = np.arange(count) < len(prompts)
        written = [list[int]() for _ in prompts]
        results = self._sharding(), None  # Each token mixer shards its own state.
        arguments = self._placed(dict(zip(EXAMPLE_FIELDS, fields, strict=True))), self._placed(rows["seed"])
        tokens, state = self._call(programs.first_tokens, (sampling,), (self._weights, *arguments), results)
        for step in range(1, sampling.max_tokens + 1):
            on_token()
            tokens = jax.device_get(tokens)
            for row in np.flatnonzero(is_open):
                written[row].append(int(tokens[row]))
                is_end = tokens[row] in stop_ids or self._has_stop_text(written[row], stop_texts[row])
                is_open[row] = not is_end
            if step == sampling.max_tokens or not is_open.any():
                break
            placed = self._placed(rows | {"token": tokens, "is_open": is_open.copy()})
            inputs = self._weights, placed, np.int32(width), np.int32(step), state
            cache = donated(self.model.mesh, 4)
            tokens, state = self._call(
                programs.next_tokens, (sampling,), inputs, results, donate_argnums=cache
            )
        return written

    def _has_stop_text(self, tokens: list[int], texts: list[str]) -> bool:
        """A token has at least one byte, so a stop text that has just ended is in the last few tokens."""
        tail = tokens[-1 - max((len(text.encode()) for text in texts), default=0) :]
        return any(text in self.tokenizer.text_with_special(tail) for text in texts if text)

    def _call(
        self, program: Callable[..., Any], static: Any, arguments: Any, shardings: Any, **options: Any
    ) -> Any:
        key = program, static, tuple(leaf.shape for leaf in jax.tree.leaves(arguments[1:]))
        if key not in self.compiled:
            # All processes leave this together. CPU collectives give a late host only seconds.
            self.compiled[key] = self._check.attempt(
                lambda: (
                    programs.trace(program, self.model, static, arguments, out_shardings=shardings, **options)
                    .lower()
                    .compile()
                )
            )
        return self.compiled[key](*arguments)

    def _placed(self, fields: Any) -> Any:
        rows = self._sharding("batch")
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, rows, x.__getitem__), fields)

    def _sharding(self, *axes: str | None) -> NamedSharding:
        return NamedSharding(self.model.mesh, spec_of(*axes))
