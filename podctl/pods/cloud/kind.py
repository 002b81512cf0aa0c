"""Find Cloud TPU pods by name, and list those of a project."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

from podctl.home import NAME_PATTERN
from podctl.notices import notify
from podctl.pods.cloud.settings import CloudSettings
from podctl.pods.google import gcloud
from podctl.pods.kind import Deletion, NotFound, PodKind, Summary
from podctl.pods.pod import Pod
from podctl.pods.recovery import PodRecovery, RecoveryRequest
from podctl.pods.reference import PodRef
from podctl.pods.settings import stored_kind, suggest_pod
from trainer.spec.errors import UserError

if TYPE_CHECKING:
    from podctl.pods.cloud.pod import CloudPod


class _CloudTpus(PodKind):
    is_in_cloud = True

    def recall(self, pod: PodRef) -> Pod | None:
        return _cloud_pod(pod) if pod.is_in_cloud or stored_kind(pod.name) == "cloud" else None

    def find(self, pod: PodRef) -> Pod | None:
        if stored_kind(pod.name) == "cloud":
            return _cloud_pod(pod, may_have_moved=not pod.zone)
        if not NAME_PATTERN.fullmatch(pod.name):
            return None
        if not (pod.project or gcloud.default_project()):
            raise NotFound(hint=gcloud.NO_PROJECT_HINT)
        found = _cloud_pod(pod, may_have_moved=not pod.zone)
        try:
            is_empty = found.resources.is_empty
        except UserError as error:
            error.message = f"There is no pod named '{pod.name}' here. {error.message}"
            error.hint = f"{suggest_pod(pod.name)} {error.hint or ''}".strip()
            raise
        if is_empty:
            raise NotFound(
                f", here or in the project {found.ref.project}{f' in {pod.zone}' if pod.zone else ''}"
            )
        return found

    def summaries(
        self, known: Sequence[Pod], zone: str | None, project: str | None, *, is_offline: bool
    ) -> list[Summary]:
        """Unless a zone or a project was asked for, a fault of the cloud hides no other pod."""
        is_filtered, rows = bool(zone or project), list[Summary]()
        projects = {project} if project else {gcloud.default_project(), *(pod.ref.project for pod in known)}
        if is_filtered and not any(projects):
            raise gcloud.no_project_error()
        for each in sorted(filter(None, projects)):
            own = [pod for pod in known if pod.ref.project == each and zone in (None, pod.ref.zone)]
            try:
                rows += map(_as_stored, own) if is_offline else list(_in_project(each, zone, own))
            except UserError as error:
                if is_filtered:
                    raise
                notify(error.with_hint)
                rows += map(_as_stored, own)
        return rows

    def recovery(self, pod: PodRef, request: RecoveryRequest) -> PodRecovery:
        from podctl.pods.cloud.recovery import CloudRecovery

        return CloudRecovery(_cloud_pod(pod), request)

    def plan_deletion(self, pod: PodRef) -> Deletion:
        from podctl.pods.cloud.lifecycle import plan_deletion

        return plan_deletion(_cloud_pod(pod))


KIND = _CloudTpus()


def _cloud_pod(pod: PodRef, *, may_have_moved: bool = False) -> "CloudPod":
    from podctl.pods.cloud.pod import CloudPod

    return CloudPod.named(pod, may_have_moved=may_have_moved)


def _in_project(project: str, zone: str | None, known: list[Pod]) -> Iterator[Summary]:
    from podctl.pods.cloud.api import EVERY_ZONE, Api
    from podctl.pods.cloud.inventory import PodResources, survey
    from podctl.pods.cloud.pod import CloudPod

    remembered = {(pod.name, str(pod.ref.zone)): cast(CloudSettings, pod.settings) for pod in known}
    found = {key: PodResources(*key) for key in remembered}
    found |= {(each.name, each.zone): each for each in survey(Api(project), zone or EVERY_ZONE)}
    for key, resources in sorted(found.items()):
        pod = CloudPod(resources.name, remembered.get(key) or CloudSettings(project=project))
        pod.take(resources)
        yield pod.summary()


def _as_stored(pod: Pod) -> Summary:
    stored = pod.settings.model_dump(include={"kind", "accelerator", "storage", "project", "zone"})
    return {"name": pod.name, "size": 0, **stored, "slices": 0, "state": "UNKNOWN", "cause": None}
