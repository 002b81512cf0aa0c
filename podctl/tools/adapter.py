"""`export --adapter`."""

from pathlib import Path

from podctl.pods.pod import Pod
from podctl.runs.records.places import run_at
from podctl.staging.progress import ToolProgress
from podctl.staging.tools import Message, run_tool
from podctl.tools.models import NamedModel
from trainer.spec.recipe.hf_config import CONFIG
from trainer.spec.recipe.origins import RUN_PREFIX
from trainer.spec.storage.pins import split_checkpoint


def export(
    model: NamedModel, pod: Pod | None, progress: ToolProgress, *, out: str, dtype: str | None
) -> Message:
    request: Message = {
        "tool": "export",
        "model": model.spec.model_dump(mode="json"),
        "out": out,
        "dtype": dtype,
    }
    request |= {"is_adapter": True, "base_text": _config_of_base(model)}
    return run_tool(
        request,
        model.files,
        pod,
        progress,
        lambda message: progress.advance(message["progress"]),
        launched=model.launched,
    )


def _config_of_base(model: NamedModel) -> str | None:
    """Read it here if the run's base is a folder of this machine, which a pod cannot reach."""
    run = run_at(split_checkpoint(model.origin.name.removeprefix(RUN_PREFIX))[0])
    base = run.latest.settings["model"].get("from") if run and run.latest.settings else None
    path = Path(base or "", CONFIG)
    return path.read_text(errors="replace") if path.is_absolute() and path.is_file() else None
