"""Find the MODEL of `export`, `generate` and `eval`, and run an operation on it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from podctl.deploy.launched_files import LaunchedFiles, inputs_of
from podctl.deploy.operations import run_operation, run_sharded
from podctl.deploy.progress import OperationProgress
from podctl.notices import notify
from podctl.operations.data import resolve_source
from podctl.pods.pod import Pod
from podctl.runs.jobs import stored_inputs
from podctl.runs.origins import find_model, run_and_step
from podctl.runs.records.run_folder import run_at
from podctl.runs.supervisor.scores import keep_scores
from trainer.spec import operations
from trainer.spec.errors import RequestError, UserError
from trainer.spec.operations import Reply, Report, Request, Settings, request
from trainer.spec.recipe.hf_config import CONFIG
from trainer.spec.recipe.loader import read_eval, read_model
from trainer.spec.recipe.origins import RUN_PREFIX, Origin
from trainer.spec.recipe.parts import ModelSpec, NamedFiles
from trainer.spec.recipe.places import Place
from trainer.spec.storage.pins import split_checkpoint


@dataclass(frozen=True)
class Target:
    """The pod and the devices on which an operation runs."""

    pod: Pod | None  # None means this machine's CPU.
    platform: str | None = None
    cpu_devices: int | None = None

    def run(
        self,
        command: str,
        request: Request[Reply],
        named: NamedFiles,
        launched: LaunchedFiles,
        progress: OperationProgress,
    ) -> Reply:
        if self.pod:
            return run_sharded(
                request, named, launched, self.pod, self.platform, self.cpu_devices or 1, command, progress
            )
        if self.platform or self.cpu_devices:
            raise RequestError(
                "--platform and --cpu-devices need a pod.", hint="For this machine, add --pod local:1"
            )
        return run_operation(request, named, None, progress, launched=launched)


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
    def settings(self) -> Settings:
        return self.spec.model_dump(mode="json")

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
        """The stored copies of the tokenizer, chat template and layer with which a run was trained."""
        return stored_inputs.origin_files(self.origin.name, inputs_of(self.files))


@dataclass(frozen=True)
class SourceToScore:
    text: str  # SOURCE, as the user wrote it
    overrides: Sequence[str]
    length: int | None
    is_chat: bool
    max_rows: int | None


def export(
    model: NamedModel,
    pod: Pod | None,
    progress: OperationProgress,
    out: str,
    dtype: str | None,
    shard_bytes: int | None,
) -> Report:
    """Export the model, or only its adapters if `shard_bytes` is None."""
    if layer := model.spec.model.layer:
        raise RequestError(
            f"{model.text} has a layer of your own, {layer}, which transformers cannot run.",
            hint="`generate`, `eval` and `model.from` take it as it is.",
        )
    operation = request(
        operations.export_model,
        model=model.settings,
        out=out,
        dtype=dtype,
        shard_bytes=shard_bytes,
        base_text=None if shard_bytes else _config_of_base(model),
    )
    return run_operation(operation, model.files, pod, progress, launched=model.launched)


def _config_of_base(model: NamedModel) -> str | None:
    """Read the config of the run's base model if that is a local folder, which a pod cannot reach."""
    run = run_at(split_checkpoint(model.origin.name.removeprefix(RUN_PREFIX))[0])
    base = run.latest.settings["model"].get("from") if run and run.latest.settings else None
    path = Path(base or "", CONFIG)
    return path.read_text(errors="replace") if path.is_absolute() and path.is_file() else None


def evaluate(
    model: NamedModel,
    target: Target,
    progress: OperationProgress,
    tasks: Mapping[str, Any] | None,
    source: SourceToScore | None,
    dtype: str | None,
) -> Report:
    """Score the model on `source` and on `tasks`, which has the keys of a recipe's `eval` section."""
    named = replace(model.files, eval=read_eval(tasks, "--tasks") if tasks else None)
    scored = None
    if source:
        resolved, places = resolve_source(source.text, source.overrides)
        named = replace(named, sources={(): resolved}, places={("model",): named.places[()], **places})
        # The trainer must see whether a split was named.
        settings = resolved.model_dump(mode="json", exclude_unset=True)
        scored = operations.SourceToScore(
            settings=settings, length=source.length, is_chat=source.is_chat, max_rows=source.max_rows
        )
    benchmarks = named.eval.model_dump(mode="json") if named.eval else None
    operation = request(
        operations.evaluate_model,
        model=model.settings,
        dtype=dtype,
        source=scored,
        tasks=benchmarks,
        cwd=os.getcwd(),
    )
    scores = target.run("eval", operation, named, model.launched, progress)
    if tasks:
        _keep_with_run(model, {key: value for key, value in scores.items() if key != "tally"})
    return scores


def _keep_with_run(model: NamedModel, scores: Report) -> None:
    try:
        if scored := run_and_step(model.text, model.origin):
            run, step = scored
            keep_scores(run, step, scores)
            notify(f"These scores of step {step} are kept with the run {run.key}.")
    except (UserError, OSError) as error:
        notify(f"These scores could not be written to the run's folder: {error}")
