"""The orders that a runner receives when it starts."""

from __future__ import annotations

from typing import TypedDict


class UserCommand(TypedDict):
    folder: str
    python: str | None
    # Both are None unless the TPU's order of hosts differs from the pod's.
    process_id: int | None
    coordinator: tuple[str, int] | None


class Command(TypedDict):
    arguments: list[str]
    variables: dict[str, str]
    xla_flags: dict[str, str]  # the variable with the flags that podctl chose, which a restart may drop
    user: UserCommand | None  # None for the trainer
    uploader: list[str] | None
    resume_flags: tuple[str, str] | None  # flags for a restart: (before the first save, after it)


class EarlierTotals(TypedDict):
    """Totals over the run's earlier attempts."""

    loss_curve: list[tuple[int, float]]
    training_seconds: float
    restarts: int


class TurnOrders(TypedDict):
    rank: float  # The lowest goes first.
    after: list[str]  # the folders, under `~/.podctl/runs`, of the runs that must have succeeded


class Deletion(TypedDict):
    """An order for the pod to delete itself once this run has succeeded and the queue is empty."""

    addresses: list[str]  # the URLs to delete
    is_owed: bool  # An earlier run with this order succeeded, so it applies however this run ends.


class AttemptOrders(TypedDict):
    """The orders that all runners of an attempt share."""

    run: str
    attempt: int
    pod: str
    workers: int
    token: str  # authenticates a runner to the coordinator
    hang_seconds: float
    heartbeat_seconds: float | None
    max_restarts: int
    restarts_spent: int
    recovering_from: str | None
    earlier: EarlierTotals
    webhook: str | None
    notify: str | None
    is_in_cloud: bool
    metadata_server: str | None
    deletion: Deletion | None
    turn: TurnOrders | None
    is_followed: bool  # The command that starts this run will queue another after it.


class Endpoint(TypedDict):
    """The coordinator's address. Worker 0 receives no port and maybe no host, and replies with both."""

    host: str
    port: int


class Orders(AttemptOrders, Endpoint):
    worker: int
    command: Command
    rescue: list[str] | None  # the command that copies outputs to storage, if the pod may be deleted next


class RunnerInput(TypedDict):
    """The JSON on a runner's standard input. The locks are file descriptors that it inherits."""

    orders: Orders
    busy_lock: int | None  # None for a run that has yet to get its turn
    alive_lock: int
