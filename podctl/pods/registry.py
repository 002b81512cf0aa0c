"""Resolve a pod's reference, by asking each kind in turn."""

import functools
import importlib
import os
from collections.abc import Iterator, Sequence

from podctl.home import NAME_PATTERN, DamagedFile, home
from podctl.notices import notify
from podctl.pods import CLOUD_KINDS, KINDS
from podctl.pods.kind import Closed, Deletion, NotFound, PodKind, PodRecovery, RecoveryRequest
from podctl.pods.pod import Pod, PodSummary
from podctl.pods.reference import PodRef, check_places
from podctl.pods.settings import is_local_name, pod_names, stored_kind, suggest_pod
from trainer.spec.errors import RequestError, UserError


@functools.cache
def kind_named(name: str) -> PodKind:
    """Imported when it is first asked, so that a local pod never waits for a cloud's libraries."""
    return importlib.import_module(KINDS[name]).KIND


def _kinds_for(pod: PodRef) -> Iterator[PodKind]:
    """The one that it is known by comes first."""
    known = pod.kind or stored_kind(pod.name)
    return map(kind_named, sorted(KINDS, key=lambda name: name != known))


def find_pod(pod: PodRef) -> Pod:
    """A name that is not known here is looked for in the cloud. Nothing is remembered until `Pod.save`."""
    absence, remembered, closed = NotFound(), None, list[Closed]()
    for kind in _kinds_for(pod):
        try:
            if found := kind.find(pod):
                if remembered:
                    notify(f"{pod.name} is now a `{found.ref.kind}` pod: the earlier one is gone.")
                return found
        except NotFound as error:
            absence, remembered = error, remembered or error.remembered
        except Closed as error:
            closed.append(error)
        except UserError:
            if not remembered:
                raise
    if remembered:
        return remembered
    raise next(iter(_worth_telling(closed)), None) or _unknown(pod.name, absence)


def _worth_telling(closed: Sequence[Closed]) -> list[UserError]:
    """A project needs only one of the APIs."""
    refusals = [api.error for api in closed if not api.is_off]
    return refusals or [api.error for api in closed if len(closed) == len(CLOUD_KINDS)]


def use_pod(pod: PodRef) -> Pod:
    """As `find_pod`, and spares the next command the search."""
    found = find_pod(pod)
    found.remember_place()
    return found


def recall_pod(pod: PodRef) -> Pod:
    """Asks nobody. A pod that is named with its zone need not be known here, or exist."""
    for kind in _kinds_for(pod):
        if (kind.is_in_cloud or not pod.is_in_cloud) and (found := kind.recall(pod)):
            return found
    raise _unknown(pod.name, NotFound())


def plan_deletion(pod: PodRef) -> Deletion:
    """One that is remembered is never looked for in another zone."""
    found = recall_pod(pod) if pod.name in pod_names() else find_pod(pod)
    return kind_named(found.settings.kind).plan_deletion(found.ref)


def recovery_of(pod: PodRef, request: RecoveryRequest) -> PodRecovery:
    if pod.is_in_cloud:
        return kind_named(recall_pod(pod).settings.kind).recovery(pod, request)
    return PodRecovery(lambda: recall_pod(pod))  # Not before it is needed: it may have been forgotten.


def canonical_name(name: str) -> str:
    return recall_pod(PodRef(name)).name if is_local_name(name) else name


def list_pods(zone: str | None, project: str | None, *, is_offline: bool) -> list[PodSummary]:
    """One that cannot be read hides no other."""
    from podctl.pods.gcp import gcloud  # A local pod's commands have no use for it.

    check_places(zone, project)
    known = []
    for name in pod_names():
        try:
            known.append(recall_pod(PodRef(name)))
        except UserError as error:
            notify(error.with_hint)
    is_filtered = bool(zone or project)
    projects = {project} if project else {gcloud.default_project(), *(pod.ref.project for pod in known)}
    if is_filtered and not any(projects):
        raise gcloud.no_project_error()
    rows = [pod.summary() for pod in known if not (is_filtered or pod.ref.is_in_cloud)]
    for asked in sorted(filter(None, projects)):
        there = [pod for pod in known if pod.ref.project == asked and zone in (None, pod.ref.zone)]
        if is_offline:
            listed = [pod.stored_summary() for pod in there]
        else:
            listed = _in_project(asked, zone, there, must_answer=is_filtered)
        rows += sorted(listed, key=lambda row: (row["name"], row["zone"] or ""))
    return rows


def _in_project(
    project: str, zone: str | None, known: Sequence[Pod], *, must_answer: bool
) -> list[PodSummary]:
    """Unless it `must_answer`, a fault of the cloud hides no other pod."""
    rows, closed = list[PodSummary](), list[Closed]()
    for name in CLOUD_KINDS:
        of_kind = [pod for pod in known if pod.settings.kind == name]
        try:
            rows += kind_named(name).summaries(project, zone, of_kind)
            continue
        except Closed as error:
            error.is_off &= not of_kind  # It was on when they were made.
            closed.append(error)
        except UserError as error:
            if must_answer:
                raise
            notify(error.with_hint)
        rows += [pod.stored_summary() for pod in of_kind]
    for refusal in _worth_telling(closed):
        if must_answer and len(closed) == len(CLOUD_KINDS):
            raise refusal
        notify(refusal.with_hint)
    return rows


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
