"""The operations that load a model. On a pod, every worker runs them and the first one replies."""

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from trainer.data.formats.reader import BadRecord
from trainer.data.sources.python_docs import python_docs
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.chat import Chat
from trainer.data.tokenization.conversation import common_length
from trainer.evaluation.evaluator import Evaluator, Prompt
from trainer.evaluation.perplexity import Perplexity, default_length, scoring_stream
from trainer.kernels.self_check import InferenceCheck
from trainer.models.abstract_model import AbstractModel
from trainer.models.exchange_check import check_exchange
from trainer.models.generator import Generator
from trainer.models.sampling import Sampling
from trainer.runtime import hardware
from trainer.runtime.cluster import Cluster, Membership, keep_programs_identical
from trainer.spec import operations
from trainer.spec.errors import RequestError, WorkError
from trainer.spec.operations import Context, Generated, Message, Report, Settings, SourceToScore, implements
from trainer.spec.parallelism.mesh import describe_mesh
from trainer.spec.recipe.evaluation import Eval
from trainer.spec.recipe.parts import ModelSpec
from trainer.spec.recipe.source import Source
from trainer.tasks.encodings.examples import prompt_ids
from trainer.weights.export import export
from trainer.weights.export_adapter import export_adapter
from trainer.weights.opened import InferenceModel

_SECONDS_BETWEEN_REPORTS = 0.1
_USUAL_MAX_LENGTH = 2048  # the harness's default, for a model whose config has no limit


@implements(operations.export_model)
def export_model(
    context: Context,
    model: Settings,
    out: str,
    dtype: str | None,
    shard_bytes: int | None,
    base_text: str | None,
) -> Report:
    opened, spec = _open_model(context, model, "float32")
    reported_at = float("-inf")

    def report(done: int, total: int) -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS:
            reported_at = time.monotonic()
            context.send({"progress": {"bytes": done, "total_bytes": total}})

    if shard_bytes is None:
        return export_adapter(opened, out, dtype, base_text, report, spec.generation_config)
    return export(opened, out, dtype, shard_bytes, report, spec.generation_config)


@implements(operations.generate_text)
def generate_text(
    context: Context,
    model: Settings,
    prompt: str | list[dict[str, str]],
    seed: int,
    sampling: Mapping[str, Any],
) -> Generated:
    opened, _ = _open_model(context, model, "float32")
    generated = generate(
        with_checked_exchange(opened, context.send), prompt, seed, Sampling(**sampling), context.send
    )
    opened.cluster.leave()
    return generated


@implements(operations.evaluate_model)
def evaluate_model(
    context: Context,
    model: Settings,
    dtype: str | None,
    source: SourceToScore | None,
    tasks: Settings | None,
    cwd: str,
) -> Report:
    """The source and the tasks are opened before the weights, which are slow to load."""
    is_builtin = source is not None and bool(source["settings"].get("builtin"))
    opened, spec = _open_model(context, model, dtype, python_docs().encode() if is_builtin else b"")
    opened, send = with_checked_exchange(opened, context.send), context.send
    settings = Eval.model_validate(tasks) if tasks else None
    perplexity = harness = None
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

        harness = Tasks(settings, opened.tokenizer, opened.storage, cwd)

    def count(what: str, done: int, total: int) -> None:
        send({"progress": f"{done:,} of {total:,} {what}"})

    def count_tokens(tokens: int, loss: float) -> None:
        send({"progress": f"{tokens:,} tokens, loss {loss:.4f}"})

    def work() -> Report:
        scores = (
            perplexity.measure(evaluator, source["max_rows"], count_tokens) if perplexity and source else {}
        )
        if harness and settings:
            length = settings.length or spec.model.max_length or _USUAL_MAX_LENGTH
            scores |= harness.score(evaluator, length, warn)
        return scores

    warn = functools.partial(send_warning, send)
    evaluator = Evaluator(opened.model, opened.tokenizer, opened.cluster, count, warn=warn)
    scores = evaluator.run(opened.load(), work)
    opened.cluster.leave()
    return scores or {}


def _open_model(
    context: Context, model: Settings, dtype: str | None, builtin_text: bytes = b""
) -> tuple[InferenceModel, ModelSpec]:
    """Join the pod's other processes, if there are any, and open the model without loading its weights."""
    spec = ModelSpec.model_validate(model)
    cluster, devices = Cluster(Membership()), []
    if platform := context.platform:
        hardware.choose_platform(platform)
        cluster = Cluster(Membership.from_environment())
        devices = hardware.find_devices(platform, context.devices)
        keep_programs_identical(platform)
    precision = _choose_precision(dtype, platform)
    opened = InferenceModel.of(spec, Storage(context.files_root, builtin_text), cluster, devices, precision)
    if len(devices) > 1 and cluster.is_leader:
        kind, mesh = devices[0].device_kind, describe_mesh(dict(opened.model.mesh.shape))
        context.send({"note": f"Sharded over {len(devices)} x {kind} in {precision}; mesh: {mesh}."})
    return opened, spec.model_copy(update={"model": spec.model.settled_as(opened.model.settings)})


def _choose_precision(dtype: str | None, platform: str | None) -> str:
    has_accelerator = platform in ("tpu", "gpu")
    if dtype == "float16" and platform == "tpu":
        raise RequestError("A TPU does not compute in float16.", hint="Use --dtype bfloat16.")
    return dtype or ("bfloat16" if has_accelerator else "float32")


Send = Callable[[Message], None]


def send_warning(send: Send, line: str) -> None:
    send({"note": f"warning: {line}"})


def with_checked_exchange(opened: InferenceModel, send: Send) -> InferenceModel:
    """Take the padded exchange of tokens if the ragged one is faulty, since inference cannot `--set` it."""
    model = opened.model
    try:
        check_exchange(model.settings, model.mesh, model.dtype)
    except WorkError as error:
        send_warning(send, f"{error.message} The padded exchange is used instead. Please report this.")
        padded = model.settings.model_copy(update={"exchange": "padded"})
        rest = model.vocab_size, model.variant, model.dtype.name, model.mesh, model.storage
        return replace(opened, model=AbstractModel(padded, *rest))
    return opened


def generate(
    opened: InferenceModel,
    prompt: str | list[dict[str, str]],
    seed: int,
    sampling: Sampling,
    send: Send = print,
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
        check = InferenceCheck(
            model.settings, model.kernels, model.mesh.devices.flat[0], opened.cluster, warn
        )
        new = check.attempt(lambda: list(generator.generate(ids, stop_ids, seed, sampling)))
    else:
        evaluator, prompts = Evaluator(model, tokenizer, opened.cluster, warn=warn), [Prompt(ids, seed, [])]
        new = evaluator.run(opened.load(), lambda: evaluator.generate(prompts, stop_ids, sampling)[0])
    if new is None:
        return {}
    has_stopped = new[-1] in stop_ids
    # Decode with the prompt, since some tokenizers drop a text's first space.
    context = ids if isinstance(prompt, str) else []
    text = tokenizer.text_of(context + (new[:-1] if has_stopped else new))
    return {
        "text": text[common_length(tokenizer.text_of(context), text) :],
        "ids": new,
        "has_stopped": has_stopped,
    }
