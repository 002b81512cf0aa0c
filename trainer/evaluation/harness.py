"""A back end of lm-evaluation-harness for podctl's models. It treats a request as the `hf` back end does."""

import itertools
from collections import defaultdict
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from trainer.data.formats.reader import BadRecord
from trainer.data.tokenization.chat import Chat, Message
from trainer.evaluation.evaluator import Evaluator, Prompt
from trainer.evaluation.packing import Request
from trainer.models.sampling import Sampling
from trainer.spec.errors import RequestError

_GENERATION_KEYS = {"until", "max_gen_toks", "do_sample", "temperature", "top_p"}
_WITHOUT_EFFECT = {"num_beams": 1, "repetition_penalty": 1, "top_k": 0, "min_p": 0}
_ONLY_FOR_SAMPLING = ("top_k", "min_p")
_LENGTH_HINT = "Raise --length, or eval.length in a recipe."


class PodctlLM(TemplateLM):
    """Its `world_size` stays 1, since the evaluator coordinates the other processes."""

    def __init__(self, evaluator: Evaluator, max_length: int) -> None:
        super().__init__()
        self._evaluator, self._tokenizer, self.max_length = evaluator, evaluator.tokenizer, max_length
        self.cut_requests = 0

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.end_id

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.start_id

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.digest

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._tokenizer.special_tokens[self.prefix_token_id])
        ids = self._tokenizer.encode_with_special([string])[0].tolist()
        return [*self._tokenizer.leading_ids, *ids] if add_special_tokens else ids

    def apply_chat_template(self, chat_history: list[Message], add_generation_prompt: bool = True) -> str:
        chat = Chat(self._tokenizer)
        try:
            text = chat.render(chat_history, is_open=add_generation_prompt)
        except BadRecord as bad:
            if len(turns := [turn for turn in chat_history if turn["role"] != "system"]) < len(chat_history):
                return self.apply_chat_template(turns, add_generation_prompt)
            raise RequestError(f"Cannot make a chat of a task: {bad.problem}.") from None
        if add_generation_prompt:
            return text
        # The model goes on with the last turn, whose spaces the template may have trimmed.
        last = chat_history[-1]["content"].lstrip()
        start = text.rindex(last.rstrip())
        return text[:start] + (last if text.startswith(last, start) else last.rstrip())

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [self._truncated(context, continuation) for _, context, continuation in requests]
        scored = self._evaluator.score(pairs) if pairs else []
        return [(float(result.log_probabilities.sum(dtype=float)), result.is_greedy) for result in scored]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        def windows(text: str) -> list[Any]:
            spans = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
            return [(None, *make_disjoint_window(window)) for window in spans]

        by_request = [windows(request.args[0]) for request in requests]
        scores = iter(self._loglikelihood_tokens(list(itertools.chain(*by_request))))
        return [sum(next(scores)[0] for _ in text_windows) for text_windows in by_request]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        tokenizer = self._tokenizer
        by_sampling = defaultdict[Sampling, dict[int, Prompt]](dict)
        for number, request in enumerate(requests):
            context, options = request.args
            sampling, until = self._generation_settings(normalize_gen_kwargs(options), request.task_name)
            ids = self.tok_encode(context) or [self.prefix_token_id]
            room = self.max_length - sampling.max_tokens
            if len(ids) > room:
                self.cut_requests += 1
            by_sampling[sampling][number] = Prompt(ids[-room:], number, until)
        texts, stop_ids = [""] * len(requests), Chat(tokenizer).stop_ids()
        for sampling, prompts in by_sampling.items():
            written = self._evaluator.generate(list(prompts.values()), stop_ids, sampling)
            for (number, prompt), ids in zip(prompts.items(), written, strict=True):
                text = tokenizer.text_of([token for token in ids if token not in tokenizer.special_tokens])
                texts[number] = postprocess_generated_text(text, prompt.stop_texts, None)
        return texts

    def _truncated(self, context: list[int], continuation: list[int]) -> Request:
        """Cut off the start of the context, so that the request fits in a row."""
        if not (context and continuation):
            raise RequestError(
                f"A task has a {'continuation' if context else 'context'} of no tokens, beside "
                f"{self._tokenizer.text_with_special(context[-20:] + continuation[:20])!r}.",
                hint="Look for an empty choice or an empty text in its data.",
            )
        if (room := self.max_length + 1 - len(continuation)) < 1:
            raise RequestError(
                f"A task has a continuation of {len(continuation):,} tokens, and the model takes "
                f"{self.max_length:,}.",
                hint=_LENGTH_HINT,
            )
        if len(context) > room:
            self.cut_requests += 1
        return context[-room:], continuation

    def _generation_settings(self, options: dict[str, Any], task: str | None) -> tuple[Sampling, list[str]]:
        temperature = float(options.get("temperature", 1)) if options["do_sample"] else 0
        samples = temperature > 0
        for key in options.keys() - _GENERATION_KEYS - set(() if samples else _ONLY_FOR_SAMPLING):
            if options[key] not in (None, _WITHOUT_EFFECT.get(key)):
                raise RequestError(
                    f"The task {task} generates with {key}: {options[key]}, which is not supported.",
                    hint=f"Its generation_kwargs may have {', '.join(sorted(_GENERATION_KEYS))}.",
                )
        if not 0 < (most := options["max_gen_toks"]) < self.max_length:
            raise RequestError(
                f"The task {task} generates up to {most:,} tokens, which leaves no room for a prompt in the "
                f"model's {self.max_length:,}.",
                hint=f"{_LENGTH_HINT} Or lower the task's max_gen_toks.",
            )
        drawing = (temperature, float(options.get("top_p", 1))) if samples else (0, 1)
        until = handle_stop_sequences(options["until"], self._tokenizer.special_tokens[self.eot_token_id])
        return Sampling(most, *drawing), until
