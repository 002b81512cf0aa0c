"""Before a step of PPO or GRPO: the model completes the prompts, and the user's function scores that.

Sampling is a second program on the training mesh. Its random draws depend only on the seed and the step, so a
checkpoint needs no random state.
"""

import inspect
import math
import numbers
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from trainer.checkpoints.integrity import State
from trainer.data.formats.reader import Record
from trainer.data.stream.batch import HostBatch
from trainer.data.stream.pipeline import Pipeline
from trainer.data.stream.shares import stable_hash
from trainer.data.stream.user_function import UserFunction, seeded
from trainer.data.tokenization.chat import ASSISTANT, Chat
from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.runtime.heartbeat import Heartbeat
from trainer.spec.errors import WorkError
from trainer.spec.recipe.step import StepSpec
from trainer.tasks.objective import Batch
from trainer.training.placement import BatchPlacement
from trainer.training.step import StepFunctions


class RewardFunction:
    """Called as TRL calls one: with lists, by the names `prompts`, `completions` and the records' columns."""

    def __init__(self, name: str, pipeline: Pipeline) -> None:
        self._function = UserFunction(name, "reward function", pipeline.storage)
        self._tokenizer = pipeline.tokenizer
        self.stop_ids = Chat(pipeline.tokenizer).stop_ids()

    def __call__(self, records: list[Record], completions: list[list[int]], seed: int) -> list[float]:
        names = dict.fromkeys(name for record in records for name in record)
        given: dict[str, Any] = {str(name): [record.get(name) for record in records] for name in names}
        texts = (
            self._tokenizer.text_of(ids[:-1] if ids[-1] in self.stop_ids else ids) for ids in completions
        )
        prompts = given.pop("prompt")
        given |= {"prompts": prompts, "completion_ids": completions}
        given["completions"] = [
            text if isinstance(prompt, str) else [{"role": ASSISTANT, "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        with seeded(seed):
            try:
                rewards = self._function.call(**self._taken(given))
                rewards = list(rewards) if isinstance(rewards, Iterable) else rewards
            except (Exception, SystemExit) as error:
                problem = self._function.describe(error)
                raise WorkError(
                    f"The reward function failed {problem}.", hint="Fix it, and resume."
                ) from None
        if not (isinstance(rewards, list) and len(rewards) == len(records) and all(map(_is_finite, rewards))):
            raise WorkError(
                f"{self._function.name}() gave {rewards!r:.80} for {len(records)} completions.",
                hint="Return a list with one finite number for each.",
            )
        return list(map(float, rewards))

    def _taken(self, given: dict[str, Any]) -> dict[str, Any]:
        parameters = inspect.signature(self._function.call).parameters
        takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        return {name: value for name, value in given.items() if takes_all or name in parameters}


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)


class Rollouts:
    def __init__(
        self,
        functions: StepFunctions,
        recipe: StepSpec,
        tokenizer: Tokenizer,
        placement: BatchPlacement,
        function: RewardFunction | None,
        heartbeat: Heartbeat,
    ) -> None:
        self._roll_out, self._sharding = functions.compile_rollout(), functions.batch_sharding
        self._recipe, self._placement, self._function, self._heartbeat = (
            recipe,
            placement,
            function,
            heartbeat,
        )
        self._stop_ids = np.array(Chat(tokenizer).stop_ids(), np.int32)

    def complete(self, state: State, prompts: Batch, on_host: HostBatch, number: int) -> Batch:
        """`number` decides the random draws."""
        self._heartbeat.doing("sampling", is_waiting=True)
        rows = self._roll_out(state["weights"], prompts, self._stop_ids, np.uint32(number))
        everyone, completions = range(len(rows["targets"])), {}
        for targets, trained in zip(
            rows["targets"].addressable_shards, rows["trained"].addressable_shards, strict=True
        ):
            for row, ids, is_new in zip(
                everyone[targets.index[0]], *map(np.asarray, (targets.data, trained.data)), strict=True
            ):
                if is_new.any():
                    completions[row] = ids[is_new > 0].tolist()
        rewards = np.zeros((len(everyone), 1), np.float32)
        if self._function and completions:
            self._heartbeat.doing("scoring")
            own = sorted(completions)
            examples = (
                on_host.examples[self._placement.host_row(row // self._recipe.group_size)] for row in own
            )
            seed = stable_hash(self._recipe.train.seed, number, own[0])
            rewards[own, 0] = self._function(
                [each.record for (each,) in examples], [completions[row] for row in own], seed
            )
        return {
            **rows,
            "rewards": jax.make_array_from_callback(rewards.shape, self._sharding, rewards.__getitem__),
        }
