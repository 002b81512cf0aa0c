"""Resolve a pod's reference, by asking each kind in turn."""

import functools
import importlib
import os
from collections.abc import Iterator, Sequence

from podctl.home import NAME_PATTERN, DamagedFile, home
from podctl.notices import notify
from podctl.pods import CLOUD_KINDS, KINDS
from podctl.pods.kind import ApiUnavailable, Deletion, PodKind, PodNotFound, PodRecovery, RecoveryRequest
from podctl.pods.pod import Pod, PodSummary
from podctl.pods.reference import PodRef, check_places
from podctl.pods.settings import is_local_name, pod_names, stored_kind, suggest_pod
from trainer.spec.errors import RequestError, UserError


@functools.cache
def kind_named(name: str) -> PodKind:
    """Import a kind on first use, so that a local pod never waits for a cloud's libraries."""
    return importlib.import_module(KINDS[name]).KIND


def _kinds_for(pod: PodRef) -> Iterator[PodKind]:
    """Return all kinds, starting with the one that the reference or the stored settings name."""
    known = pod.kind or stored_kind(pod.name)
    return map(kind_named, sorted(KINDS, key=lambda name: name != known))


def find_pod(pod: PodRef) -> Pod:
    """Find the pod among the stored ones, or else in the cloud. Nothing is stored until `Pod.save`."""
    absence = PodNotFound()
    remembered: Pod | None = None
    unavailable: list[ApiUnavailable] = []
    for kind in _kinds_for(pod):
        try:
            if match := kind.find(pod):
                if remembered:
                    notify(f"{pod.name} is now a `{match.ref.kind}` pod: the earlier one is gone.")
                return match
        except PodNotFound as error:
            absence, remembered = error, remembered or error.remembered
        except ApiUnavailable as error:
            unavailable.append(error)
        except UserError:
            if not remembered:
                raise
    if remembered:
        return remembered
    if errors := _errors_to_report(unavailable):
        raise errors[0]
    raise _unknown(pod.name, absence)


def _errors_to_report(unavailable: Sequence[ApiUnavailable]) -> list[UserError]:
    """Return the denials. A disabled API is an error only if all are, because a project needs just one."""
    all_are_unavailable = len(unavailable) == len(CLOUD_KINDS)
    denials = [api.error for api in unavailable if not api.is_off]
    return denials or [api.error for api in unavailable if all_are_unavailable]


def use_pod(ref: PodRef) -> Pod:
    """Find the pod and save where it is, so that the next command does not search for it."""
    pod = find_pod(ref)
    pod.remember_location()
    return pod


def recall_pod(pod: PodRef) -> Pod:
    """Return the pod with no network call. If its zone is named, it need not be stored or even exist."""
    for kind in _kinds_for(pod):
        if (kind.is_in_cloud or not pod.is_in_cloud) and (recalled := kind.recall(pod)):
            return recalled
    raise _unknown(pod.name, PodNotFound())


def plan_deletion(ref: PodRef) -> Deletion:
    # Never search other zones for a stored pod: one there with the same name is a different pod.
    pod = recall_pod(ref) if ref.name in pod_names() else find_pod(ref)
    return kind_named(pod.settings.kind).plan_deletion(pod.ref)


def recovery_for(pod: PodRef, request: RecoveryRequest) -> PodRecovery:
    if pod.is_in_cloud:
        return kind_named(recall_pod(pod).settings.kind).recovery(pod, request)
    return PodRecovery(lambda: recall_pod(pod))  # Recall it late: `pod rm` may have removed it.


def canonical_name(name: str) -> str:
    return recall_pod(PodRef(name)).name if is_local_name(name) else name


def list_pods(zone: str | None, project: str | None, *, is_offline: bool) -> list[PodSummary]:
    """List the pods. A pod whose settings cannot be read is reported, and the others are still listed."""
    from podctl.pods.gcp import gcloud  # A local pod's commands do not need this import.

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
    for project_id in sorted(filter(None, projects)):
        stored = [pod for pod in known if pod.ref.project == project_id and zone in (None, pod.ref.zone)]
        if is_offline:
            listed = [pod.stored_summary() for pod in stored]
        else:
            listed = _in_project(project_id, zone, stored, must_answer=is_filtered)
        rows += sorted(listed, key=lambda row: (row["name"], row["zone"] or ""))
    return rows


def _in_project(
    project: str, zone: str | None, known: Sequence[Pod], *, must_answer: bool
) -> list[PodSummary]:
    """List a project's pods. Unless `must_answer`, report an API's error and list its stored pods."""
    rows, unavailable = list[PodSummary](), list[ApiUnavailable]()
    for name in CLOUD_KINDS:
        of_kind = [pod for pod in known if pod.settings.kind == name]
        try:
            rows += kind_named(name).summaries(project, zone, of_kind)
            continue
        except ApiUnavailable as error:
            if of_kind:  # The API was enabled when these pods were created, so report the error.
                error.is_off = False
            unavailable.append(error)
        except UserError as error:
            if must_answer:
                raise
            notify(error.with_hint)
        rows += [pod.stored_summary() for pod in of_kind]
    for refusal in _errors_to_report(unavailable):
        if must_answer and len(unavailable) == len(CLOUD_KINDS):
            raise refusal
        notify(refusal.with_hint)
    return rows


def default_pod(*, may_guess: bool = True) -> tuple[str, str]:
    """Return the name of the pod to use when none is given, and a phrase that says where it came from."""
    if name := os.environ.get("PODCTL_POD"):
        return name, "from $PODCTL_POD"
    if may_guess and (last := home() / "last-pod").exists():
        name = last.read_text(encoding="utf-8", errors="replace")
        if not NAME_PATTERN.fullmatch(name.replace(":", "-")):
            raise DamagedFile(last, "Name the pod with --pod, which fixes it.")
        is_known = is_local_name(name) or name in pod_names()
        return name, "the last one used" if is_known else f"the last one used according to {last}"
    raise RequestError("No pod was named.", hint="Pass --pod NAME, or --pod local for this machine.")


def _unknown(name: str, absence: PodNotFound) -> RequestError:
    hint = f"{suggest_pod(name)} Add one with `podctl pod add NAME --hosts …`. {absence.hint}"
    return RequestError(f"There is no pod named '{name}'{absence.where}.", hint=hint.strip())
