"""Start an attempt on all workers or on none, with the orders that its runners get."""

import secrets
from collections.abc import Callable, Mapping, Sequence

from podctl.remote.agents.agent import Agent
from podctl.remote.agents.fleet import Fleet
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.orders import (
    AttemptOrders,
    Deletion,
    Earlier,
    Endpoint,
    Orders,
    TurnOrders,
)
from podctl.runs.jobs.launch import StagedJob
from podctl.runs.records.bundles import keep_bundle
from podctl.runs.records.record import Attempt, Run
from podctl.runs.records.run_folder import portable
from podctl.runs.records.snapshot import final_snapshot
from podctl.runs.supervisor import recording
from podctl.runs.supervisor.policy import Hooks
from trainer.spec.errors import WorkError
from trainer.spec.storage.record_folder import RUN, attempt_name


def start(
    fleet: Fleet,
    run: Run,
    attempt: Attempt,
    staged: StagedJob,
    orders_for: Callable[[Run], AttemptOrders],
    rescue: Mapping[int, list[str]] | None = None,
) -> None:
    """Each runner joins worker 0's, and none starts its command until all have.

    `orders_for` is given the run once `attempt` is its latest. `rescue` has each worker's command for
    copying its outputs to the storage.
    """
    endpoint = Endpoint(host=fleet.workers[0].internal_address or "", port=0)

    shared: AttemptOrders

    def start_runner(agent: Agent) -> Endpoint:
        index = agent.worker.index
        command, files = staged.commands[index]
        orders: Orders = {
            **shared,
            **endpoint,
            "worker": index,
            "command": command,
            "rescue": rescue[index] if rescue else None,
        }
        files = files | (record_files(run) if index == 0 else {})
        return agent.call(
            calls.start_runner, attempt=run.remote_folder(attempt, index), files=files, orders=orders
        )

    def discard_runner(agent: Agent) -> None:
        agent.call(calls.discard_runner, attempt=run.remote_folder(attempt, agent.worker.index))

    with recording.new_attempt(run, attempt):
        if staged.bundle:
            keep_bundle(run, staged.bundle)
        shared = orders_for(run)
        try:
            endpoint = fleet.each(start_runner, only=[0]).require_all()[0]
            fleet.each(start_runner, only=range(1, attempt.workers)).require_all()
        except BaseException as error:
            fleet.each(discard_runner)
            if isinstance(error, WorkError):
                raise WorkError(
                    f"{error.message}\nThe run was started on no worker.", hint=error.hint
                ) from None
            raise


def attempt_orders(
    run: Run,
    hooks: Hooks,
    metadata_server: str | None,
    deletion: Deletion | None,
    after: Sequence[Run] = (),
    *,
    is_followed: bool = False,
) -> AttemptOrders:
    """For the run's latest attempt. `after` has the runs that must have succeeded when its turn comes."""
    attempt, rules = run.latest, run.latest.rules
    awaited = [each.folder_on_workers for each in after]
    return AttemptOrders(
        run=run.name,
        attempt=attempt.number,
        pod=attempt.pod,
        workers=attempt.workers,
        token=secrets.token_hex(16),
        hang_seconds=rules.hang_seconds,
        heartbeat_seconds=rules.heartbeat_seconds,
        max_restarts=rules.max_restarts,
        restarts_spent=attempt.restarts_spent,
        recovering_from=attempt.recovering_from,
        earlier=_earlier(run),
        webhook=hooks.webhook,
        notify=hooks.notify,
        is_in_cloud=attempt.pod_ref.is_in_cloud,
        metadata_server=metadata_server,
        deletion=deletion,
        turn=TurnOrders(rank=attempt.queue.rank, after=awaited) if attempt.queue else None,
        is_followed=is_followed,
    )


def _earlier(run: Run) -> Earlier:
    last = final_snapshot(run, run.attempts[-2]) if run.attempts[1:] else None
    if last is None:
        return Earlier(loss_curve=[], training_seconds=0.0, restarts=0)
    restarts = last.restarts + bool(run.latest.recovering_from)
    return Earlier(
        loss_curve=list(last.loss_curve), training_seconds=last.training_seconds, restarts=restarts
    )


def record_files(run: Run) -> dict[str, str]:
    """For worker 0 to put beside the checkpoints, which the control node itself may not reach."""
    files = {RUN: portable(run)}
    for attempt in run.attempts[:-1]:
        if final := final_snapshot(run, attempt):
            files[f"{attempt_name(attempt.number)}/final.json"] = final.encode()
    return {name: content.decode() for name, content in files.items()}
