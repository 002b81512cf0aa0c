"""`podctl generate` and `podctl eval`. On a pod every worker runs them, and the first has the answer."""

import functools
from collections.abc import Callable
from typing import Any, TypedDict

from trainer.data.formats.reader import BadRecord
from trainer.data.tokenization.chat import Chat
from trainer.data.tokenization.conversation import common_length
from trainer.evaluation.evaluator import Evaluator, Prompt
from trainer.evaluation.perplexity import Perplexity, default_length, scoring_stream
from trainer.kernels.fallback import Fallback
from trainer.models.generator import Generator
from trainer.models.sampling import Sampling
from trainer.spec.errors import RequestError
from trainer.spec.recipe.data import Source
from trainer.spec.recipe.evaluation import Eval
from trainer.spec.recipe.parts import ModelSpec
from trainer.tasks.common.examples import prompt_ids
from trainer.weights.opened import InferenceModel

Send = Callable[[dict[str, Any]], None]

_USUAL_MAX_LENGTH = 2048  # the harness's, for a model that does not say


def _warn(send: Send, line: str) -> None:
    send({"note": f"warning: {line}"})


def generate(
    opened: InferenceModel, prompt: str | list[dict[str, str]], seed: int, rules: Sampling, send: Send = print
) -> dict[str, Any]:
    tokenizer, model, chat = opened.tokenizer, opened.model, Chat(opened.tokenizer)
    try:
        ids = prompt_ids(tokenizer, prompt) if isinstance(prompt, str) else chat.prompt(prompt)
    except BadRecord as bad:
        raise RequestError(f"Cannot use this prompt: {bad.problem}.") from None
    stop_ids, warn = chat.stop_ids(), functools.partial(_warn, send)
    new: list[int] | None
    if model.mesh.size == 1:
        generator = Generator(model, opened.load())
        new = Fallback(model.mesh.devices.flat[0], opened.cluster, warn).attempt(
            "Inference", lambda: list(generator.generate(ids, stop_ids, seed, rules))
        )
    else:
        evaluator, prompts = Evaluator(model, tokenizer, opened.cluster, warn=warn), [Prompt(ids, seed, [])]
        new = evaluator.run(opened.load(), lambda: evaluator.generate(prompts, stop_ids, rules)[0])
    if new is None:
        return {}
    has_stopped = new[-1] in stop_ids
    # Decoded after the prompt, since some tokenizers drop a text's first space.
    context = ids if isinstance(prompt, str) else []
    text = tokenizer.text_of(context + new[: len(new) - has_stopped])
    return {
        "text": text[common_length(tokenizer.text_of(context), text) :],
        "ids": new,
        "has_stopped": has_stopped,
    }


class SourceToScore(TypedDict):
    settings: dict[str, Any]  # of a `Source`
    length: int | None
    is_chat: bool
    max_rows: int | None


def evaluate(
    opened: InferenceModel,
    spec: ModelSpec,
    send: Send,
    source: SourceToScore | None,
    tasks: dict[str, Any] | None,
    working_folder: str,
) -> dict[str, Any]:
    """On a source, on the `Eval` in `tasks`, or on both. Each is opened before the slow weights."""
    settings, perplexity, harness = Eval.model_validate(tasks) if tasks else None, None, None
    if source and opened.cluster.is_leader:
        trained_length = opened.saved.recipe.data.sequence_length if opened.saved else None
        length = source["length"] or default_length(spec, trained_length)
        stream = scoring_stream(
            spec, Source.model_validate(source["settings"]), length, is_chat=source["is_chat"]
        )
        perplexity = Perplexity(stream, opened.tokenizer, opened.storage)
        for note in perplexity.notes:
            send({"note": note})
    if settings and opened.cluster.is_leader:
        from trainer.evaluation.tasks import Tasks

        harness = Tasks(settings, opened.tokenizer, opened.storage, working_folder)

    def count(what: str, done: int, total: int) -> None:
        send({"progress": f"{done:,} of {total:,} {what}"})

    def count_tokens(tokens: int, loss: float) -> None:
        send({"progress": f"{tokens:,} tokens, loss {loss:.4f}"})

    def work() -> dict[str, Any]:
        found = (
            perplexity.measure(evaluator, source["max_rows"], count_tokens) if perplexity and source else {}
        )
        if harness and settings:
            length = settings.length or spec.model.max_length or _USUAL_MAX_LENGTH
            found |= harness.score(evaluator, length, warn)
        return found

    warn = functools.partial(_warn, send)
    evaluator = Evaluator(opened.model, opened.tokenizer, opened.cluster, count, warn=warn)
    return evaluator.run(opened.load(), work) or {}
