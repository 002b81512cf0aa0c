"""The part of `PodKind` that both of Google's APIs share."""

import abc
import importlib
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from podctl.home import NAME_PATTERN
from podctl.pods import CLOUD_KINDS
from podctl.pods.gcp import gcloud
from podctl.pods.gcp.pod import GcpPod, R
from podctl.pods.gcp.refusals import Refused
from podctl.pods.gcp.settings import GcpSettings, Order, mark_deleted
from podctl.pods.kind import ApiUnavailable, Deletion, PodKind, PodNotFound, PodRecovery, RecoveryRequest
from podctl.pods.pod import Pod, PodSummary
from podctl.pods.reference import PodRef
from podctl.pods.settings import stored_kind, suggest_pod
from trainer.spec.errors import UserError

P = TypeVar("P", bound=GcpPod[Any, Any])
ReportState = Callable[[str], None]


class GcpKind(PodKind, Generic[P, R]):
    is_in_cloud = True
    pod_class: type[P]
    recovery_class: str  # It is imported by this full name, because few commands need it.

    @abc.abstractmethod
    def check_order(self, order: Order) -> None: ...

    @abc.abstractmethod
    def create(
        self, pod: P, order: Order, report: ReportState, on_queued: Callable[[], None], *, waits: bool
    ) -> None:
        """Request the pod. First delete what is left of a lost pod of this name, if podctl created it."""

    @abc.abstractmethod
    def delete(self, pod: P, resources: R, report: ReportState) -> None:
        """Delete the pod, which had these `resources` when the user was asked."""

    def what_stays(self, resources: R) -> list[str]:
        """Return a sentence for each thing that outlives the pod's deletion."""
        return []

    def recall(self, pod: PodRef) -> Pod | None:
        stored = stored_kind(pod.name)
        kind = pod.kind or (CLOUD_KINDS[0] if pod.is_in_cloud and stored not in CLOUD_KINDS else stored)
        return self.pod_class.named(pod) if kind == self.pod_class.KIND else None

    def find(self, pod: PodRef) -> Pod | None:
        if not NAME_PATTERN.fullmatch(pod.name):
            return None
        stored = stored_kind(pod.name)
        if not (stored in CLOUD_KINDS or pod.project or gcloud.default_project()):
            raise PodNotFound(hint=gcloud.NO_PROJECT_HINT)
        candidate = self.pod_class.named(pod, may_have_moved=not pod.zone)
        try:
            if not candidate.resources.is_empty:
                return candidate
        except UserError as error:
            if stored == candidate.KIND:
                raise
            error.message = f"There is no pod named '{pod.name}' here. {error.message}"
            error.hint = f"{suggest_pod(pod.name)} {error.hint or ''}".strip()
            raise _classify(error) from None
        where = f", here or in the project {candidate.ref.project}{f' in {pod.zone}' if pod.zone else ''}"
        raise PodNotFound(where, remembered=candidate if stored == candidate.KIND else None)

    def summaries(self, project: str, zone: str | None, known: Sequence[Pod]) -> list[PodSummary]:
        remembered = {(pod.name, str(pod.ref.zone)): pod for pod in known if isinstance(pod, GcpPod)}
        by_key = {key: self.pod_class.resources_class(*key) for key in remembered}
        try:
            listed = self.pod_class.survey(self.pod_class.api_class(project), zone, None)
        except UserError as error:
            raise _classify(error) from None
        by_key |= {(resources.name, resources.zone): resources for resources in listed}
        rows = []
        for key, resources in by_key.items():
            settings = GcpSettings(kind=self.pod_class.KIND, project=project)
            pod = remembered.get(key) or self.pod_class(resources.name, settings)
            pod.set_resources(resources)
            rows.append(pod.summary())
        return rows

    def recovery(self, pod: PodRef, request: RecoveryRequest) -> PodRecovery:
        module, _, name = self.recovery_class.rpartition(".")
        return getattr(importlib.import_module(module), name)(self.pod_class.named(pod), request)

    def plan_deletion(self, pod: PodRef) -> Deletion:
        target = self.pod_class.named(pod)
        remembered = target.ref  # A regional group may since have moved to another zone.
        resources, login = target.check_deletable(), target.api.login

        def carry_out(report: ReportState) -> None:
            if not resources.is_empty:
                self.delete(target, resources, report)
            mark_deleted(remembered)

        login.use_for_everything()  # From here on, only the identity that the user is shown acts.
        account = f", as {login.identity.acts_as}" if login.identity.acts_as else ""
        facts = ", ".join(filter(None, [resources.accelerator, resources.state]))
        subject = f"{target.name} ({facts}) in {resources.zone}, project {target.settings.project}{account}"
        notes = " ".join(filter(None, [resources.cause, *self.what_stays(resources)]))
        return Deletion(target, None if resources.is_empty else subject, notes or None, carry_out)


def _classify(error: UserError) -> Exception:
    """Wrap a denial as `ApiUnavailable`. Return any other error as it is: the API may still have the pod."""
    if isinstance(error, Refused) and error.may_be_the_zone:
        return ApiUnavailable(error, is_off=error.is_api_off)
    return error
