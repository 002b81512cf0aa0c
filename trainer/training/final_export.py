"""Carry out a recipe's `export`: write the last checkpoint for transformers, before the run finishes."""

import json
import os
import subprocess
import sys
import tempfile
from typing import Any

from trainer.data.sources.storage import Storage
from trainer.runtime.cluster import Cluster
from trainer.spec import operations
from trainer.spec.errors import RequestError, WorkError
from trainer.spec.faults import with_retries
from trainer.spec.recipe.hf_config import CONFIG
from trainer.spec.recipe.loader import read_model
from trainer.spec.recipe.origins import origin_of_run
from trainer.spec.recipe.schema import Recipe
from trainer.spec.storage.record_folder import EXPORT, EXPORTED
from trainer.spec.storage.store import open_store
from trainer.training.report import Reporter
from trainer.weights.export_folder import MARKER

_SHARD_BYTES = 2 << 30
_POLL_SECONDS = 5


def export_folder(recipe: Recipe, run_folder: str) -> str:
    return os.path.expanduser(recipe.export) if isinstance(recipe.export, str) else f"{run_folder}/{EXPORT}"


def check_export_folder(recipe: Recipe, run_folder: str, cluster: Cluster) -> None:
    """Refuse a folder that is in use before training starts, and not when the work is done."""
    out = export_folder(recipe, run_folder)
    if cluster.broadcast(lambda: with_retries(lambda: open_store(out).read(CONFIG), out) is not None):
        raise RequestError(f"export: {out} already holds a model.", hint="Name a new one: --set export=DIR")


def export_last_step(
    recipe: Recipe, run_folder: str, step: int, storage: Storage, cluster: Cluster, report: Reporter
) -> None:
    """Process 0 exports in a child process that uses only the CPU. The others wait for the result."""
    report.phase("exporting")
    out = export_folder(recipe, run_folder)
    export = _Export(recipe, run_folder, step, out, storage.staged_root) if cluster.is_leader else None
    # Poll for the result, since one long wait would time out.
    while (answer := cluster.broadcast(lambda: export.wait() if export else None)) is None:
        report.heartbeat.begin("exporting")
    if error := answer.get("error"):
        raise (RequestError if error["exit_status"] == RequestError.exit_status else WorkError)(
            f"Step {step} is saved, but cannot be exported. {error['message']}",
            hint=f"{error['hint'] or ''} A resume tries again, and takes --set export=DIR.".strip(),
        )
    report.events.emit("export", step=step, path=out)
    report.say(f"step {step}: exported to {out}")


def _is_done(run_folder: str, step: int, out: str) -> bool:
    """Record the export before it starts, so that a run that is interrupted after it knows the folder."""
    store, destination = open_store(run_folder), open_store(out)
    note = json.dumps({"step": step, "path": out}).encode()
    if destination.read(CONFIG) is None:
        store.write(EXPORTED, note)
        return False
    return store.read(EXPORTED) == note and destination.read(MARKER) is None


class _Export:
    def __init__(self, recipe: Recipe, run_folder: str, step: int, out: str, staged_root: str | None) -> None:
        self._child: subprocess.Popen[str] | None = None
        if with_retries(lambda: _is_done(run_folder, step, out), out):
            return
        model = read_model(origin_of_run(f"{run_folder}/{step}", recipe.to_settings()), "export")
        request = operations.request(
            operations.export_model,
            model=model.model_dump(mode="json"),
            out=out,
            dtype=None,
            shard_bytes=_SHARD_BYTES,
            base_text=None,
        )
        self._output = tempfile.TemporaryFile("w+")  # noqa: SIM115 (read once the child has ended)
        self._child = subprocess.Popen(
            [sys.executable, "-m", "trainer.operations", *filter(None, [staged_root])],
            env={**os.environ, "JAX_PLATFORMS": "cpu"},
            stdin=subprocess.PIPE,
            stdout=self._output,
            text=True,
        )
        assert self._child.stdin is not None
        with self._child.stdin as pipe:
            pipe.write(request.encode({}))

    def wait(self) -> dict[str, Any] | None:
        """Wait a few seconds. Return the child's last message if it has ended, and otherwise None."""
        if self._child is None:
            return {}
        try:
            status = self._child.wait(_POLL_SECONDS)
        except subprocess.TimeoutExpired:
            return None
        self._output.seek(0)
        last = json.loads("".join(self._output.readlines()[-1:]) or "{}")
        crash = {"message": f"Its process ended with status {status}.", "hint": None, "exit_status": 1}
        return last if "summary" in last or "error" in last else {"error": crash}
