"""Ask the pod's provider what workers cannot report: a failed slice, or the watcher's expired login."""

import time
from collections.abc import Callable

from podctl.notices import notify
from podctl.pods.kind import PodRecovery
from podctl.runs.records.record import Attempt
from podctl.runs.records.snapshot import Snapshot
from trainer.spec.errors import UserError
from trainer.spec.faults import is_transient, status_of

_SECONDS_BETWEEN_CHECKS = 30
_SECONDS_BETWEEN_TRIES = 2

Tell = Callable[[str, Snapshot, str], None]  # takes an event for the hooks, the run's state and a cause


class PodHealth:
    def __init__(self, patience: float, tell: Tell) -> None:
        """The pod is checked at least every `patience` seconds. An API outage is retried for that long."""
        self._patience, self._tell = patience, tell
        self._interval = max(min(patience, _SECONDS_BETWEEN_CHECKS), 1)
        self._checked_at, self._has_reported_login = time.monotonic(), False
        self._restarts_left: dict[int, int] = {}  # by attempt, as of the pod's last healthy check

    def detect_failure(self, snapshot: Snapshot, pod: PodRecovery, attempt: Attempt) -> Snapshot | None:
        """Return the attempt's state with the pod's failure as its cause, or None if the pod has not failed.

        Restarts that were spent on the broken pod do not count against the budget.
        """
        if snapshot.has_ended:
            is_in_doubt = snapshot.state == "failed" and not snapshot.is_recoverable and pod.checks_health
            cause = self._check(snapshot, pod, waits=True) if is_in_doubt else None
        else:
            cause = self._check_if_due(snapshot, pod, attempt.number)
        if not cause:
            return None
        left = self._restarts_left.get(attempt.number, attempt.rules.max_restarts - attempt.restarts_spent)
        return snapshot.with_changes(cause=cause, restarts_left=max(left, 0))

    def check_login(self, snapshot: Snapshot, pod: PodRecovery) -> None:
        self._check_if_due(snapshot, pod, None)

    def note_expired_login(self, error: BaseException, snapshot: Snapshot) -> bool:
        """Return whether `error` means an expired login. The hooks are called once for each expiry."""
        if not isinstance(error, UserError) or status_of(error) != 401:
            return False
        if not self._has_reported_login:
            self._has_reported_login = True
            cause = (
                f"{error.message} Until the watcher has a login, it cannot replace the pod. Run `gcloud auth "
                "login` on its machine. With application default credentials, renew them and watch again."
            )
            notify(f"warning: {cause}")
            self._tell("login_expired", snapshot, cause)
        return True

    def _check_if_due(self, snapshot: Snapshot, pod: PodRecovery, attempt: int | None) -> str | None:
        if time.monotonic() - self._checked_at < self._interval:
            return None
        return self._check(snapshot, pod, attempt)

    def _check(
        self, snapshot: Snapshot, pod: PodRecovery, attempt: int | None = None, *, waits: bool = False
    ) -> str | None:
        deadline = time.monotonic() + self._patience
        while True:
            try:
                cause = pod.check_health()
                break
            except UserError as error:
                self.note_expired_login(error, snapshot)
                if not (waits and is_transient(error)) or time.monotonic() > deadline:
                    return None
                time.sleep(_SECONDS_BETWEEN_TRIES)
            finally:
                self._checked_at = time.monotonic()
        self._has_reported_login = False
        if attempt and not cause:
            self._restarts_left[attempt] = snapshot.restarts_left
        return cause
