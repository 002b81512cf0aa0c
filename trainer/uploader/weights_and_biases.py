"""Send the run's metrics to Weights & Biases."""

import os
from pathlib import Path
from typing import Any

from trainer.uploader.blocks import NewEvents, scalars

_SECONDS_TO_START = 60


class WeightsAndBiases:
    """One run there, through every restart and resume."""

    def __init__(self, events: Path, name: str, run_id: str, settings: dict[str, Any]) -> None:
        self._events, self._name, self._id, self._settings = NewEvents(events), name, run_id, settings
        self._run: Any = None
        self._last_steps: dict[str, int] = {}  # by the kind of event

    def update(self) -> None:
        self._run = self._run or self._open()
        for event in self._events:
            # A step there cannot be replaced, so one that is done again is left out.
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
