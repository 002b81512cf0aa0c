"""`export`, `generate` and `eval`."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from podctl.deploy.launched_files import LaunchedFiles, inputs_of
from podctl.deploy.pod_tools import run_sharded
from podctl.deploy.progress import ToolProgress
from podctl.deploy.tools import Message, run_tool
from podctl.notices import notify
from podctl.operations.sources import resolve_source
from podctl.pods.pod import Pod
from podctl.runs.jobs import stored_inputs
from podctl.runs.origins import find_model, run_of
from podctl.runs.records.places import run_at
from podctl.runs.supervisor.scores import keep_scores
from trainer.spec.errors import RequestError, UserError
from trainer.spec.recipe.hf_config import CONFIG
from trainer.spec.recipe.loader import read_eval, read_model
from trainer.spec.recipe.origins import RUN_PREFIX, Origin
from trainer.spec.recipe.parts import ModelSpec, NamedFiles
from trainer.spec.recipe.places import Place
from trainer.spec.storage.pins import split_checkpoint


@dataclass(frozen=True)
class Target:
    """Where a tool runs."""

    pod: Pod | None  # None: on this machine's CPU
    platform: str | None = None
    cpu_devices: int | None = None


@dataclass(frozen=True)
class NamedModel:
    text: str  # MODEL, as the user wrote it
    origin: Origin
    spec: ModelSpec

    @classmethod
    def find(cls, text: str, step: int | None, *, must_generate: bool) -> Self:
        origin = find_model(text, step)
        if origin.is_scorer and must_generate:
            raise RequestError(
                f"{text} is a reward model, which gives no tokens.", hint="It can be exported."
            )
        return cls(text, origin, read_model(origin, "MODEL"))

    @property
    def files(self) -> NamedFiles:
        spec = self.spec
        return NamedFiles(
            {(): Place("MODEL", Path.cwd())},
            models={("model",): spec.model},
            tokenizer=spec.tokenizer,
            chat_template=spec.chat_template,
            functions={("model", "layer"): spec.model.layer} if spec.model.layer else {},
            requirements=spec.requirements,
        )

    @property
    def launched(self) -> LaunchedFiles:
        """A run's tokenizer, chat template and layer, as it was trained with them."""
        return stored_inputs.of_origin(self.origin.name, inputs_of(self.files))


@dataclass(frozen=True)
class SourceToScore:
    text: str  # SOURCE
    overrides: Sequence[str]
    length: int | None
    is_chat: bool
    max_rows: int | None


def export(
    model: NamedModel,
    pod: Pod | None,
    progress: ToolProgress,
    *,
    out: str,
    dtype: str | None,
    shard_bytes: int,
    only_adapter: bool,
) -> Message:
    if layer := model.spec.model.layer:
        raise RequestError(
            f"{model.text} has a layer of your own, {layer}, which transformers cannot run.",
            hint="`generate`, `eval` and `model.from` take it as it is.",
        )
    request = _request("export", model, out=out, dtype=dtype)
    if only_adapter:
        request |= {"is_adapter": True, "base_text": _config_of_base(model)}
    else:
        request["shard_bytes"] = shard_bytes
    return run_tool(
        request, model.files, pod, progress, functools.partial(_show, progress), launched=model.launched
    )


def _config_of_base(model: NamedModel) -> str | None:
    """Read it here if the run's base is a folder of this machine, which a pod cannot reach."""
    run = run_at(split_checkpoint(model.origin.name.removeprefix(RUN_PREFIX))[0])
    base = run.latest.settings["model"].get("from") if run and run.latest.settings else None
    path = Path(base or "", CONFIG)
    return path.read_text(errors="replace") if path.is_absolute() and path.is_file() else None


def generate(
    model: NamedModel,
    target: Target,
    progress: ToolProgress,
    *,
    prompt: str | list[dict[str, str]],
    seed: int,
    rules: Mapping[str, float],
) -> Message:
    return _run(
        _request("generate", model, dtype="float32", prompt=prompt, seed=seed, rules=rules),
        model.files,
        model.launched,
        target,
        progress,
    )


def evaluate(
    model: NamedModel,
    target: Target,
    progress: ToolProgress,
    *,
    tasks: Mapping[str, Any] | None,
    source: SourceToScore | None,
    dtype: str | None,
) -> Message:
    """`tasks` has the keys of a recipe's `eval`."""
    named = model.files
    request = _request("eval", model, dtype=dtype, tasks=None, source=None, working_folder=os.getcwd())
    if tasks:
        settings = read_eval(tasks, "--tasks")
        named, request["tasks"] = replace(named, eval=settings), settings.model_dump(mode="json")
    if source:
        resolved, places = resolve_source(source.text, source.overrides)
        named = replace(named, sources={(): resolved}, places={("model",): named.places[()], **places})
        request["source"] = {
            # The trainer must see whether a split was named.
            "settings": resolved.model_dump(mode="json", exclude_unset=True),
            "length": source.length,
            "is_chat": source.is_chat,
            "max_rows": source.max_rows,
        }
    found = _run(request, named, model.launched, target, progress)
    if tasks:
        _keep_with_run(model, {key: value for key, value in found.items() if key != "tally"})
    return found


def _keep_with_run(model: NamedModel, found: Message) -> None:
    try:
        if scored := run_of(model.text, model.origin):
            keep_scores(*scored, found)
            notify(f"These scores of step {scored[1]} are kept with the run {scored[0].key}.")
    except (UserError, OSError) as error:
        notify(f"These scores could not be written to the run's folder: {error}")


def _request(tool: str, model: NamedModel, **arguments: Any) -> Message:
    return {"tool": tool, "model": model.spec.model_dump(mode="json"), **arguments}


def _run(
    request: Message, named: NamedFiles, launched: LaunchedFiles, target: Target, progress: ToolProgress
) -> Message:
    show = functools.partial(_show, progress)
    if target.pod:
        return run_sharded(
            request, named, launched, target.pod, target.platform, target.cpu_devices or 1, progress, show
        )
    if target.platform or target.cpu_devices:
        raise RequestError(
            "--platform and --cpu-devices need a pod.", hint="For this machine, add --pod local:1"
        )
    return run_tool(request, named, None, progress, show, launched=launched)


def _show(progress: ToolProgress, message: Message) -> None:
    if isinstance(message["progress"], str):
        progress.activity(0, message["progress"])
    else:
        progress.advance(message["progress"])
