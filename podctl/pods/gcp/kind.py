"""What the registry asks of a kind, for both of Google's APIs."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from podctl.home import NAME_PATTERN
from podctl.pods import CLOUD_KINDS
from podctl.pods.gcp import gcloud
from podctl.pods.gcp.pod import GooglePod, R
from podctl.pods.gcp.refusals import Refused
from podctl.pods.gcp.settings import GoogleSettings, Order
from podctl.pods.kind import Closed, NotFound, PodKind
from podctl.pods.pod import Pod
from podctl.pods.reference import PodRef
from podctl.pods.settings import stored_kind, suggest_pod
from podctl.pods.summary import PodSummary
from trainer.spec.errors import UserError

P = TypeVar("P", bound=GooglePod[Any])
Report = Callable[[str], None]  # takes a state


class GoogleKind(PodKind, Generic[P, R]):
    is_in_cloud = True
    pod_class: type[P]

    @abc.abstractmethod
    def survey(self, project: str, zone: str | None) -> list[R]: ...

    @abc.abstractmethod
    def check_order(self, order: Order) -> None: ...

    @abc.abstractmethod
    def create(
        self, pod: P, order: Order, report: Report, on_queued: Callable[[], None], *, waits: bool
    ) -> None:
        """What is left of a dead pod that podctl made goes first."""

    def recall(self, pod: PodRef) -> Pod | None:
        stored = stored_kind(pod.name)
        kind = pod.kind or (CLOUD_KINDS[0] if pod.is_in_cloud and stored not in CLOUD_KINDS else stored)
        return self.pod_class.named(pod) if kind == self.pod_class.KIND else None

    def find(self, pod: PodRef) -> Pod | None:
        if not NAME_PATTERN.fullmatch(pod.name):
            return None
        stored = stored_kind(pod.name)
        if not (stored in CLOUD_KINDS or pod.project or gcloud.default_project()):
            raise NotFound(hint=gcloud.NO_PROJECT_HINT)
        found = self.pod_class.named(pod, may_have_moved=not pod.zone)
        try:
            if not found.resources.is_empty:
                return found
        except UserError as error:
            if stored == found.KIND:
                raise
            error.message = f"There is no pod named '{pod.name}' here. {error.message}"
            error.hint = f"{suggest_pod(pod.name)} {error.hint or ''}".strip()
            raise _as_closed(error) from None
        where = f", here or in the project {found.ref.project}{f' in {pod.zone}' if pod.zone else ''}"
        raise NotFound(where, remembered=found if stored == found.KIND else None)

    def summaries(self, project: str, zone: str | None, known: Sequence[Pod]) -> list[PodSummary]:
        remembered = {(pod.name, str(pod.ref.zone)): pod for pod in known if isinstance(pod, GooglePod)}
        found = {key: self.pod_class.nothing(*key) for key in remembered}
        try:
            found |= {(each.name, each.zone): each for each in self.survey(project, zone)}
        except UserError as error:
            raise _as_closed(error) from None
        rows = []
        for key, resources in found.items():
            settings = GoogleSettings(kind=self.pod_class.KIND, project=project)
            pod = remembered.get(key) or self.pod_class(resources.name, settings)
            pod.take(resources)
            rows.append(pod.summary())
        return rows


def _as_closed(error: UserError) -> Exception:
    """After any other fault, the API may well hold a pod that the user can reach."""
    if isinstance(error, Refused) and error.may_be_the_zone:
        return Closed(error, is_off=error.is_api_off)
    return error
