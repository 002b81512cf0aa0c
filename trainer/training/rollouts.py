"""Sample completions for a step of PPO or GRPO, and score them with the user's reward function.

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
    """Calls the user's function as TRL does, with lists named `prompts`, `completions` and each column."""

    def __init__(self, name: str, pipeline: Pipeline) -> None:
        self._function = UserFunction(name, "reward function", pipeline.storage)
        self._tokenizer = pipeline.tokenizer
        self.stop_ids = Chat(pipeline.tokenizer).stop_ids()

    def __call__(self, records: list[Record], completions: list[list[int]], seed: int) -> list[float]:
        names = dict.fromkeys(name for record in records for name in record)
        arguments: dict[str, Any] = {str(name): [record.get(name) for record in records] for name in names}
        without_stop = (ids[:-1] if ids[-1] in self.stop_ids else ids for ids in completions)
        texts = map(self._tokenizer.text_of, without_stop)
        prompts = arguments.pop("prompt")
        arguments |= {"prompts": prompts, "completion_ids": completions}
        arguments["completions"] = [
            text if isinstance(prompt, str) else [{"role": ASSISTANT, "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        with seeded(seed):
            try:
                rewards = self._function.call(**self._accepted(arguments))
                rewards = list(rewards) if isinstance(rewards, Iterable) else rewards
            except (Exception, SystemExit) as error:
                message = f"The reward function failed {self._function.describe(error)}."
                raise WorkError(message, hint="Fix it, and resume.") from None
        if not (isinstance(rewards, list) and len(rewards) == len(records) and all(map(_is_finite, rewards))):
            raise WorkError(
                f"{self._function.name}() gave {rewards!r:.80} for {len(records)} completions.",
                hint="Return a list with one finite number for each.",
            )
        return list(map(float, rewards))

    def _accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        parameters = inspect.signature(self._function.call).parameters
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        return {name: value for name, value in arguments.items() if takes_all or name in parameters}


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
        self._recipe, self._placement = recipe, placement
        self._function, self._heartbeat = function, heartbeat
        self._stop_ids = np.array(Chat(tokenizer).stop_ids(), np.int32)

    def complete(self, state: State, prompts: Batch, on_host: HostBatch, number: int) -> Batch:
        """Return the completed rows with their rewards. `number` seeds the sampling."""
        self._heartbeat.begin("sampling", is_waiting=True)
        rows = self._roll_out(state["weights"], prompts, self._stop_ids, np.uint32(number))
        all_rows = range(len(rows["targets"]))
        completions = {}
        shards = zip(rows["targets"].addressable_shards, rows["trained"].addressable_shards, strict=True)
        for targets, trained in shards:
            arrays = np.asarray(targets.data), np.asarray(trained.data)
            for row, ids, is_completion in zip(all_rows[targets.index[0]], *arrays, strict=True):
                if is_completion.any():
                    completions[row] = ids[is_completion > 0].tolist()
        rewards = np.zeros((len(all_rows), 1), np.float32)
        if self._function and completions:
            self._heartbeat.begin("scoring")
            local_rows = sorted(completions)
            prompt_rows = [self._placement.host_row(row // self._recipe.group_size) for row in local_rows]
            records = [on_host.examples[row][0].record for row in prompt_rows]
            seed = stable_hash(self._recipe.train.seed, number, local_rows[0])
            rewards[local_rows, 0] = self._function(records, [completions[row] for row in local_rows], seed)
        placed = jax.make_array_from_callback(rewards.shape, self._sharding, rewards.__getitem__)
        return {**rows, "rewards": placed}
