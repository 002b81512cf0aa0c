"""Classify the errors of Google Cloud's APIs, and give a hint for each."""

import re
from collections.abc import Collection

from podctl.pods.gcp.login import LOGIN_HINT
from trainer.spec.errors import RequestError, UserError, WorkError
from trainer.spec.faults import is_transient

# These come from google/rpc/code.proto. Any other gRPC code is a server error.
_HTTP_STATUSES = {3: 400, 5: 404, 6: 409, 7: 403, 8: 429, 9: 400, 10: 409, 11: 400, 16: 401}
# Google does not document the HTTP status of a refusal for this quota, so podctl looks for the quota's name.
_ADDRESS_QUOTA = "IN_USE_ADDRESSES"
# These patterns are compiled only when something is refused.
_NO_CAPACITY = r"(?i:capacity|enough resources)"
# An allocation quota gets the same status as a rate limit, and waiting does not help it.
_ALLOCATION_QUOTA = rf"(?i:quota)|{_NO_CAPACITY}|{_ADDRESS_QUOTA}"
_RATE_LIMIT = r"(?i)per (minute|second)|\brate\b|requests"
_ZONE_WITHOUT_TPUS = r"Location \S+ is not found"
# Compute Engine sends these codes with 403 or 503, where the Cloud TPU API would send 429.
_EXHAUSTED = r"(?i)rate_?limit_?exceeded|quota_?exceeded|resource_pool_exhausted"
_API_OFF = {"SERVICE_DISABLED", "accessNotConfigured"}
_NOT_READY = {"resourceNotReady", "RESOURCE_NOT_READY"}
_IN_USE = {"resourceInUseByAnotherResource", "RESOURCE_IN_USE_BY_ANOTHER_RESOURCE"}


class Refused(UserError):
    """An error response from Google Cloud. `codes` are its machine-readable reasons."""

    def __init__(self, action: str, status: int, reason: str, codes: Collection[str] = ()) -> None:
        status = 429 if any(re.search(_EXHAUSTED, code) for code in codes) else status
        self.is_api_off = not _API_OFF.isdisjoint(codes)
        self.is_in_use = not _IN_USE.isdisjoint(codes)
        self.is_denial = status in (401, 403)
        # A conflict means that another change to the resource is under way, or was made since it was read.
        self.is_conflict = status in (409, 412) or not _NOT_READY.isdisjoint(codes)
        super().__init__(f"Cannot {action}: {reason.rstrip('.')}.", hint=_hint(status, reason))
        self.status, self.reason = status, reason
        may_succeed_later = self.is_conflict or _ADDRESS_QUOTA in reason
        is_wrong_request = status in (400, 401, 403, 404) and not may_succeed_later
        self.exit_status = (RequestError if is_wrong_request else WorkError).exit_status

    @classmethod
    def from_grpc(cls, action: str, code: int, message: str | None) -> "Refused":
        return cls(action, _HTTP_STATUSES.get(code, 500), message or "it failed")

    @property
    def is_transient(self) -> bool:
        """Return whether the same call may work in a moment. A lack of quota or capacity lasts longer."""
        is_quota = re.search(_ALLOCATION_QUOTA, self.reason) and not re.search(_RATE_LIMIT, self.reason)
        return is_transient(self.status) and not (self.status == 429 and is_quota)

    @property
    def is_for_quota(self) -> bool:
        return self.status == 429 or _ADDRESS_QUOTA in self.reason

    @property
    def may_be_the_zone(self) -> bool:
        """Return whether the zone may be the cause. One without TPUs for us looks like a missing role."""
        return self.status in (400, 403, 404)


def _hint(status: int, reason: str) -> str | None:
    if _ADDRESS_QUOTA in reason:
        return (
            f"Each worker takes one external IP address, and the region's {_ADDRESS_QUOTA} quota is used up. "
            "Raise that quota, or take none with `podctl pod create NAME --internal-ip --iap`. "
            "That needs Private Google Access on the subnetwork, the role "
            "roles/iap.tunnelResourceAccessor for you, and Cloud NAT for the workers to reach the internet."
        )
    if re.search(_NO_CAPACITY, reason):
        return "Try again later, or in another zone with --zone."
    if status == 429 and not re.search(_RATE_LIMIT, reason):
        return (
            "Preempted and suspended pods hold quota until they are deleted: see `podctl pod ls` and "
            "`podctl pod delete`. Spot pods have a quota of their own."
        )
    if re.search(_ZONE_WITHOUT_TPUS, reason):
        return "That zone has no TPUs in this API, or none for this project. Choose another with --zone."
    if status == 401:
        return LOGIN_HINT
    if status == 403:
        return "Check the project, that the API is enabled in it, and your account's roles."
    return "Try again in a while." if is_transient(status) else None
