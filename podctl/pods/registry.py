"""Resolve a pod's reference, by asking each kind in turn."""

import functools
import importlib
import os

from podctl.home import NAME_PATTERN, DamagedFile, home
from podctl.notices import notify
from podctl.pods import KINDS
from podctl.pods.kind import Deletion, NotFound, PodKind, Summary
from podctl.pods.pod import Pod
from podctl.pods.recovery import PodRecovery, RecoveryRequest
from podctl.pods.reference import PodRef, check_places
from podctl.pods.settings import is_local_name, pod_names, suggest_pod
from trainer.spec.errors import RequestError, UserError


@functools.cache
def _kind(name: str) -> PodKind:
    """Imported when it is first asked, so that a local pod never waits for a cloud's libraries."""
    return importlib.import_module(f"podctl.pods.{name}.kind").KIND


def find_pod(pod: PodRef) -> Pod:
    """A name that is not known here is looked for in the cloud. Nothing is remembered until `Pod.save`."""
    absence = NotFound()
    for kind in map(_kind, KINDS):
        try:
            if found := kind.find(pod):
                return found
        except NotFound as error:
            absence = error
    raise _unknown(pod.name, absence)


def use_pod(pod: PodRef) -> Pod:
    """As `find_pod`, and spares the next command the search."""
    found = find_pod(pod)
    found.remember_place()
    return found


def recall_pod(pod: PodRef) -> Pod:
    """Asks nobody. A pod that is named with its zone need not be known here, or exist."""
    for kind in map(_kind, KINDS):
        if (kind.is_in_cloud or not pod.is_in_cloud) and (found := kind.recall(pod)):
            return found
    raise _unknown(pod.name, NotFound())


def plan_deletion(pod: PodRef) -> Deletion:
    """One that is remembered is never looked for in another zone."""
    found = recall_pod(pod) if pod.name in pod_names() else find_pod(pod)
    return _kind(found.settings.kind).plan_deletion(found.ref)


def recovery_of(pod: PodRef, request: RecoveryRequest) -> PodRecovery:
    if pod.is_in_cloud:
        return _kind(recall_pod(pod).settings.kind).recovery(pod, request)
    return PodRecovery(lambda: recall_pod(pod))  # Not before it is needed: it may have been forgotten.


def canonical_name(name: str) -> str:
    return recall_pod(PodRef(name)).name if is_local_name(name) else name


def list_pods(zone: str | None, project: str | None, *, is_offline: bool) -> list[Summary]:
    """One that cannot be read hides no other."""
    check_places(zone, project)
    known = []
    for name in pod_names():
        try:
            known.append(recall_pod(PodRef(name)))
        except UserError as error:
            notify(error.with_hint)
    rows = [
        row
        for name in KINDS
        for row in _kind(name).summaries(
            [pod for pod in known if pod.settings.kind == name], zone, project, is_offline=is_offline
        )
    ]
    return _in_order(rows)


def _in_order(rows: list[Summary]) -> list[Summary]:
    """Those in a cloud come last, as their kinds list them."""
    own = sorted((row for row in rows if "zone" not in row), key=lambda row: row["name"])
    return [*own, *(row for row in rows if "zone" in row)]


def default_pod(*, may_guess: bool = True) -> tuple[str, str]:
    """The name to use when none is given, and where it comes from."""
    if name := os.environ.get("PODCTL_POD"):
        return name, "from $PODCTL_POD"
    if may_guess and (last := home() / "last-pod").exists():
        name = last.read_text(encoding="utf-8", errors="replace")
        if not NAME_PATTERN.fullmatch(name.replace(":", "-")):
            raise DamagedFile(last, "Name the pod with --pod, which fixes it.")
        is_known = is_local_name(name) or name in pod_names()
        return name, "the last one used" if is_known else f"the last one used according to {last}"
    raise RequestError("No pod was named.", hint="Pass --pod NAME, or --pod local for this machine.")


def _unknown(name: str, absence: NotFound) -> RequestError:
    hint = f"{suggest_pod(name)} Add one with `podctl pod add NAME --hosts …`. {absence.hint}"
    return RequestError(f"There is no pod named '{name}'{absence.where}.", hint=hint.strip())
