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
    request = {"tool": "export", "model": model.spec.model_dump(mode="json"), "out": out, "dtype": dtype}
    request |= {"is_adapter": True, "base_files": _base_files(model)}
    return run_tool(
        request,
        model.files,
        pod,
        progress,
        lambda message: progress.advance(message["progress"]),
        launched=model.launched,
    )


def _base_files(model: NamedModel) -> dict[str, str] | None:
    """Read the configs of a run's base if that is a folder of this machine, which a pod cannot reach."""
    run = run_at(split_checkpoint(model.origin.name.removeprefix(RUN_PREFIX))[0])
    base = Path(run.latest.settings["model"].get("from") or "") if run and run.latest.settings else Path()
    paths = (base / name for name in (CONFIG, "adapter_config.json") if base.is_absolute())
    return {path.name: path.read_text(errors="replace") for path in paths if path.is_file()} or None
