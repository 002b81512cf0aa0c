"""`podctl generate` and `podctl eval`. On a pod every worker runs them, and the first has the answer."""

from collections.abc import Callable
from typing import Any

from trainer.data.chat import Chat, common_length
from trainer.data.examples import prompt_ids
from trainer.data.formats.reader import BadRecord
from trainer.evaluation.evaluator import Evaluator, Prompt
from trainer.evaluation.perplexity import Perplexity
from trainer.models.sampling import Sampling
from trainer.models.writer import Writer
from trainer.spec.errors import RequestError
from trainer.spec.recipe import Recipe
from trainer.weights.opened import Opened

Send = Callable[[dict[str, Any]], None]

_USUAL_MAX_LENGTH = 2048  # the harness's, for a model that does not say


def generate(
    opened: Opened, prompt: str | list[dict[str, str]], seed: int, rules: Sampling
) -> dict[str, Any]:
    tokenizer, model, chat = opened.tokenizer, opened.model, Chat(opened.tokenizer)
    try:
        ids = prompt_ids(tokenizer, prompt) if isinstance(prompt, str) else chat.prompt(prompt)
    except BadRecord as bad:
        raise RequestError(f"Cannot use this prompt: {bad.problem}.") from None
    stop_ids = chat.stop_ids()
    new: list[int] | None
    if model.mesh.size == 1:
        new = list(Writer(model, opened.load()).write(ids, stop_ids, seed, rules))
    else:
        evaluator, prompts = Evaluator(model, tokenizer, opened.cluster), [Prompt(ids, seed, [])]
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


def evaluate(
    opened: Opened, recipe: Recipe, send: Send, has_source: bool, most_rows: int | None, working_folder: str
) -> dict[str, Any]:
    """On the recipe's source, on its `eval`, or on both. Each is opened first, since weights take long."""
    source = tasks = None
    if has_source and opened.cluster.is_leader:
        source = Perplexity(recipe, opened.tokenizer, opened.storage)
    if recipe.eval and opened.cluster.is_leader:
        from trainer.evaluation.tasks import Tasks

        tasks = Tasks(recipe.eval, opened.tokenizer, opened.storage, working_folder)

    def count(what: str, done: int, total: int) -> None:
        send({"progress": f"{done:,} of {total:,} {what}"})

    def count_tokens(tokens: int, loss: float) -> None:
        send({"progress": f"{tokens:,} tokens, loss {loss:.4f}"})

    def work() -> dict[str, Any]:
        found = source.measure(evaluator, most_rows, count_tokens) if source else {}
        if tasks and recipe.eval:
            length = recipe.eval.length or recipe.model.max_length or _USUAL_MAX_LENGTH
            found |= tasks.score(evaluator, length, lambda line: send({"note": f"warning: {line}"}))
        return found

    evaluator = Evaluator(opened.model, opened.tokenizer, opened.cluster, count)
    return evaluator.run(opened.load(), work) or {}
