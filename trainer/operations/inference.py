"""Generate text from one prompt."""

import functools
from collections.abc import Callable

from trainer.data.formats.reader import BadRecord
from trainer.data.tokenization.chat import Chat
from trainer.data.tokenization.conversation import common_length
from trainer.evaluation.evaluator import Evaluator, Prompt
from trainer.kernels.fallback import Fallback
from trainer.models.generator import Generator
from trainer.models.sampling import Sampling
from trainer.spec.errors import RequestError
from trainer.spec.operations import Generated, Message
from trainer.tasks.common.examples import prompt_ids
from trainer.weights.opened import InferenceModel

Send = Callable[[Message], None]


def send_warning(send: Send, line: str) -> None:
    send({"note": f"warning: {line}"})


def generate(
    opened: InferenceModel, prompt: str | list[dict[str, str]], seed: int, rules: Sampling, send: Send = print
) -> Generated:
    tokenizer, model, chat = opened.tokenizer, opened.model, Chat(opened.tokenizer)
    try:
        ids = prompt_ids(tokenizer, prompt) if isinstance(prompt, str) else chat.prompt(prompt)
    except BadRecord as bad:
        raise RequestError(f"Cannot use this prompt: {bad.problem}.") from None
    stop_ids, warn = chat.stop_ids(), functools.partial(send_warning, send)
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
