"""Pass a run's metrics from its event file to TensorBoard and to Weights & Biases.

Each tracker's library is slow to import, so it is imported only when it is first used.
"""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.spec.events import Event, read_events
from trainer.spec.metrics import evaluation_metrics
from trainer.spec.storage.record_folder import BLOCK_BYTES, TENSORBOARD
from trainer.spec.storage.store import Store

_SECONDS_TO_START = 60


class NewEvents:
    """Each iteration yields the events that were added since the last one."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def __iter__(self) -> Iterator[Event]:
        if self._path.exists():
            with self._path.open("rb") as file:
                file.seek(self._offset)
                for line in file:
                    if line.endswith(b"\n"):
                        self._offset += len(line)
                        yield from read_events([line])


def scalars(event: Event) -> dict[str, float]:
    """Return the values that a tracker plots for an event, under the names of `podctl metrics`."""
    if event["event"] != "step":
        return evaluation_metrics(event)
    return {
        name: value
        for name, value in event.items()
        if isinstance(value, int | float) and name not in ("version", "time", "step")
    }


class TensorBoardFiles:
    """The files depend only on the events, so an uploader that restarts writes the same bytes."""

    def __init__(self, store: Store, events: Path, attempt: int) -> None:
        self._store, self._events, self._attempt = store, NewEvents(events), attempt
        self._number, self._content, self._stored = 0, b"", 0

    def update(self) -> None:
        self._flush()  # Retry whatever failed last time.
        for event in self._events:
            if record := _tensorboard_record(event):
                if not self._content:
                    self._content = _framed(wall_time=event["time"], file_version="brain.Event:2")
                self._content += record
                if len(self._content) >= BLOCK_BYTES:
                    self._flush()
        self._flush()

    def _flush(self) -> None:
        if len(self._content) > self._stored:
            # TensorBoard reads the files in the order of their names.
            name = f"{TENSORBOARD}/events.out.tfevents.{self._attempt:04}.{self._number:06}"
            self._store.grow(name, self._content)
            self._stored = len(self._content)
        if len(self._content) >= BLOCK_BYTES:
            self._number, self._content, self._stored = self._number + 1, b"", 0


def _tensorboard_record(event: Event) -> bytes:
    """Return no bytes for an event that TensorBoard does not show."""
    if event["event"] == "start":  # This makes TensorBoard drop the steps that will be done again.
        return _framed(wall_time=event["time"], step=event["step"] + 1, session_log={"status": "START"})
    values = [{"tag": name, "simple_value": value} for name, value in scalars(event).items()]
    return _framed(wall_time=event["time"], step=event["step"], summary={"value": values}) if values else b""


def _framed(**fields: Any) -> bytes:
    from tensorboardX.proto import event_pb2
    from tensorboardX.record_writer import masked_crc32c

    data = event_pb2.Event(**fields).SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, data))


class WeightsAndBiases:
    """Logs to a single W&B run through every restart and resume."""

    def __init__(self, events: Path, name: str, run_id: str, settings: dict[str, Any]) -> None:
        self._events, self._name, self._id, self._settings = NewEvents(events), name, run_id, settings
        self._run: Any = None
        self._last_steps: dict[str, int] = {}  # by the kind of event

    def update(self) -> None:
        self._run = self._run or self._open()
        for event in self._events:
            # W&B cannot replace a logged step, so skip steps that are repeated after a restart.
            if (values := scalars(event)) and event["step"] > self._last_steps.get(event["event"], 0):
                self._last_steps[event["event"]] = event["step"]
                self._run.log({"step": event["step"], **values})

    def close(self) -> None:
        if self._run:
            self._run.finish()

    def _open(self) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        run = wandb.init(
            **self._settings["tracking"]["wandb"],
            name=self._name,
            id=f"{self._name[:40]}-{self._id}",
            resume="allow",
            config=self._settings,
            # This process is not the trainer, so its output, code and machine would only mislead.
            settings=wandb.Settings(
                init_timeout=_SECONDS_TO_START,
                console="off",
                quiet=True,
                x_disable_stats=True,
                x_disable_meta=True,
            ),
        )
        run.define_metric("*", step_metric="step")
        self._last_steps["step"] = run.summary.get("step", 0)
        return run
