"""Write the run's metrics as TensorBoard's event files."""

import struct
from pathlib import Path

from tensorboardX.proto import event_pb2, summary_pb2
from tensorboardX.record_writer import masked_crc32c

from trainer.spec.events import Event
from trainer.spec.storage.record_folder import BLOCK_BYTES, TENSORBOARD
from trainer.spec.storage.store import Store
from trainer.uploader.blocks import NewEvents, scalars


class TensorBoardFiles:
    """The bytes follow from the events alone, so an uploader that starts again writes the same."""

    def __init__(self, store: Store, events: Path, attempt: int) -> None:
        self._store, self._events, self._attempt = store, NewEvents(events), attempt
        self._number, self._content, self._stored = 0, b"", 0

    def update(self) -> None:
        self._flush()  # What failed last time.
        for event in self._events:
            if message := _message(event):
                if not self._content:
                    self._content = _framed(
                        event_pb2.Event(wall_time=event["time"], file_version="brain.Event:2")
                    )
                self._content += _framed(message)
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


def _message(event: Event) -> event_pb2.Event | None:
    if event["event"] == "start":  # makes TensorBoard drop the steps that will be done again
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        return event_pb2.Event(wall_time=event["time"], step=event["step"] + 1, session_log=start)
    values = [
        summary_pb2.Summary.Value(tag=name, simple_value=value) for name, value in scalars(event).items()
    ]
    summary = summary_pb2.Summary(value=values)
    return event_pb2.Event(wall_time=event["time"], step=event["step"], summary=summary) if values else None


def _framed(message: event_pb2.Event) -> bytes:
    data = message.SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, data))
