"""What `pod ls` and `pod show` report. `docs/reference/json.md` is generated from the docstrings here."""

from typing import NotRequired, TypedDict

from podctl.pods.workers import WorkerSummary


class PodSummary(TypedDict):
    """`podctl pod ls --json` prints a list of pods. Only those in Google Cloud have the last five fields."""

    name: str
    """The pod's name."""
    size: int
    """The number of workers. 0 if Google Cloud was not asked or did not answer."""
    kind: str
    """`local`, `hosts` (a list of SSH hosts), `cloud` (the Cloud TPU API) or `compute` (Compute Engine)."""
    storage: str | None
    """The folder or bucket for its runs' checkpoints, if one was set."""
    accelerator: str | None
    """The TPU type of one slice, such as `v6e-16`. Null if it has none, or podctl does not know it."""
    project: NotRequired[str | None]
    """The Google Cloud project."""
    zone: NotRequired[str | None]
    """The zone."""
    slices: NotRequired[int]
    """The number of slices. 0 if Google Cloud was not asked or did not answer."""
    state: NotRequired[str]
    """The Cloud TPU API's own state, or a Compute Engine state as listed under `pod show`. It is
    `NOT_FOUND` if the pod no longer exists, and `UNKNOWN` with `--offline` or if the API failed."""
    cause: NotRequired[str | None]
    """Why the pod is not ready. Null if it is ready, or if nothing is known beyond its state."""


class PodDetails(PodSummary):
    """`podctl pod show NAME --json` prints one object."""

    workers: list[WorkerSummary]
    """How each worker is reached. The list is empty while the pod has no machines running."""
