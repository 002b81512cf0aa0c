"""Choose the Google identity for a project or a bucket, keep using it, and tell the user when it changes.

A user may have two identities: application default credentials, and gcloud's login.
"""

import contextlib
import datetime
import functools
import json
import os
import shutil
import subprocess
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import google.auth
from google.auth.credentials import AnonymousCredentials, Credentials
from google.auth.exceptions import GoogleAuthError, RefreshError, TransportError

from podctl.home import home, write_private
from podctl.notices import notify
from podctl.pods.gcp import gcloud
from trainer.spec.errors import RequestError, UserError
from trainer.spec.faults import is_transient

T = TypeVar("T")

LOGIN_HINT = "Run `gcloud auth login`, or point GOOGLE_APPLICATION_CREDENTIALS at a service account's key."
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_GCLOUD_SECONDS = 60
# gcloud does not say how old its cached token is. A denial before this time also fetches a new token.
_TOKEN_LIFE = datetime.timedelta(minutes=15)
_GCLOUD_IS_OFFLINE = "Max retries exceeded"  # what its HTTP client says when it cannot connect

_choosing = threading.Lock()


class Identity(Credentials):
    """A Google account that stays the same while podctl runs, even if gcloud's files change."""

    account: str | None = None
    origin = "no credentials"

    def __init__(self) -> None:
        super().__init__()
        # gcloud's setting is a delegation chain, and the last account in it is the one to act as.
        chain = gcloud.setting("auth", "impersonate_service_account") or ""
        self.impersonated = chain.replace(",", " ").split()

    @property
    def acts_as(self) -> str | None:
        return self.impersonated[-1] if self.impersonated else self.account

    def __str__(self) -> str:
        source = f"{self.account} ({self.origin})" if self.account else self.origin
        return f"{self.acts_as}, impersonated by {source}" if self.impersonated else source


class Anonymous(AnonymousCredentials, Identity):
    def __init__(self) -> None:
        super().__init__()
        self.impersonated = []


class _GcloudLogin(Identity):
    """gcloud's login, for which `gcloud auth login` writes no application default credentials."""

    def __init__(self) -> None:
        super().__init__()
        override = next((name for name in gcloud.LOGIN_OVERRIDES if gcloud.setting("auth", name)), None)
        self.origin = f"gcloud's auth/{override}" if override else "gcloud's login"
        self.account = None if override else gcloud.setting("core", "account")
        # gcloud's variables override its files, so these pin the account even if the user switches it.
        self._pinned = {
            "CLOUDSDK_AUTH_IMPERSONATE_SERVICE_ACCOUNT": ",".join(self.impersonated),
            **({"CLOUDSDK_CORE_ACCOUNT": self.account} if self.account else {}),
        }

    def refresh(self, request: Any) -> None:
        try:
            result = subprocess.run(
                ["gcloud", "auth", "print-access-token", "--quiet"],
                env=os.environ | self._pinned,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_GCLOUD_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            is_late = isinstance(error, subprocess.TimeoutExpired)
            raise RefreshError(f"gcloud did not answer: {error}", retryable=is_late) from None
        words = result.stdout.split()
        if result.returncode or not words:
            problem = f"cannot impersonate {self.acts_as}" if self.impersonated else "has no login"
            raise RefreshError(
                f"gcloud {problem}: {' '.join(result.stderr.split())[:500]}",
                retryable=_GCLOUD_IS_OFFLINE in result.stderr,
            )
        self.token = words[-1]
        self.expiry = datetime.datetime.now(datetime.UTC).replace(tzinfo=None) + _TOKEN_LIFE


class _DefaultCredentials(Identity):
    """Application default credentials. The file is read late, so a broken one falls back to gcloud."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self.origin = path, f"the application default credentials in {path}"
        self._loaded: Credentials | None = None

    def refresh(self, request: Any) -> None:
        try:
            loaded = self._loaded = self._loaded or self._load(request)
            loaded.refresh(request)
        except TransportError:
            raise
        except (OSError, ValueError, AttributeError, GoogleAuthError) as error:
            purpose = f" for {self.acts_as}" if self.impersonated else ""
            reason = " ".join(" ".join(map(str, error.args)).split())[:500]
            message = f"{self._path} gives no token{purpose}: {reason}"
            raise RefreshError(message, retryable=is_transient(error)) from None
        self.token, self.expiry, self._quota_project_id = loaded.token, loaded.expiry, loaded.quota_project_id

    def _load(self, request: Any) -> Credentials:
        fields = json.loads(self._path.read_bytes())
        with warnings.catch_warnings(action="ignore"):  # It warns of untrusted files. This is the user's.
            source, _ = google.auth.load_credentials_from_dict(fields, _SCOPES, request=request)
        self.account = getattr(source, "service_account_email", None) or fields.get("account") or None
        if self.acts_as == self.account:
            self.impersonated = []
            return source
        return _Impersonation(source, self.impersonated)


class _Impersonation(Credentials):
    """Credentials that impersonate a service account. google-auth's ignore gcloud's endpoint setting."""

    def __init__(self, source: Credentials, chain: list[str]) -> None:
        super().__init__()
        self._source = source
        *self._delegates, self._target = (f"projects/-/serviceAccounts/{account}" for account in chain)

    def refresh(self, request: Any) -> None:
        self._source.refresh(request)
        headers = {"Content-Type": "application/json"}
        self._source.apply(headers)
        response = request(
            f"{gcloud.endpoint('iamcredentials')}/{self._target}:generateAccessToken",
            method="POST",
            headers=headers,
            body=json.dumps({"delegates": self._delegates, "scope": _SCOPES}),
        )
        fields = json.loads(response.data)
        if "accessToken" not in fields:
            message = fields.get("error", {}).get("message", f"IAM answered {response.status}")
            raise RefreshError(message, retryable=is_transient(int(response.status)))
        self.token = fields["accessToken"]
        self.expiry = datetime.datetime.fromisoformat(fields["expireTime"]).replace(tzinfo=None)


def find_identities() -> list[Identity]:
    """Return the user's identities, in the order in which to try them."""
    if os.environ.get("PODCTL_TPU_ENDPOINT"):
        return [Anonymous()]
    path = gcloud.default_credentials_file()
    identities: list[Identity] = [_DefaultCredentials(path)] if path else []
    if shutil.which("gcloud"):
        identities.append(_GcloudLogin())
    if not identities:
        raise RequestError(
            "There are no Google Cloud credentials: gcloud is not installed, and there are no "
            "application default credentials.",
            hint=LOGIN_HINT,
        )
    return identities


_only_identity: list[Identity] = []  # set by `Login.use_for_everything`


class Login:
    """A choice among the user's identities: each is tried until a call is accepted, and that one is kept.

    Default credentials may be stale, or belong to another account, while gcloud's login works.
    """

    def __init__(self, place: str) -> None:
        self._place, self.is_chosen = place, False
        self._candidates = _only_identity.copy() or find_identities()

    @property
    def identity(self) -> Identity:
        return self._candidates[0]

    def call(self, attempt: Callable[[Identity], T], is_denial: Callable[[UserError], bool]) -> T:
        denials: list[tuple[Identity, UserError]] = []
        for identity in self._candidates:
            try:
                result = attempt(identity)
            except UserError as error:
                if not is_denial(error):
                    raise
                denials.append((identity, error))
            else:
                self._choose(identity, denials)
                return result
        # Prefer the error of an identity that got a token, which says more than a missing login does.
        denial = next((error for identity, error in denials if identity.token), denials[0][1])
        if not isinstance(self.identity, Anonymous):
            tried = ", and then as ".join(str(identity) for identity, _ in denials)
            denial.hint = f"{denial.hint or ''} podctl tried as {tried}.".strip()
        raise denial

    def use_for_everything(self) -> None:
        """Use only this identity from now on, so that a deletion acts as the account that the user saw."""
        _only_identity[:] = [self.identity]

    def _choose(self, identity: Identity, denials: list[tuple[Identity, UserError]]) -> None:
        with _choosing:
            if self.is_chosen or isinstance(identity, Anonymous):
                return
            self._candidates, self.is_chosen = [identity], True
        path = home() / "identities" / quote(self._place, safe="")
        previous = None  # the identity that the previous command used
        with contextlib.suppress(OSError):
            previous = path.read_text(encoding="utf-8", errors="replace")
        if previous != str(identity):
            with contextlib.suppress(OSError):
                write_private(path, str(identity).encode(errors="replace"))
        if denials:
            refused, denial = denials[0]
            notify(f"Using {self._place} as {identity}, and not as {refused}. {denial.message}")
        elif previous != str(identity):
            change = f", and no longer as {previous}" if previous else ""
            notify(f"Using {self._place} as {identity}{change}.")


@functools.cache
def login_for(place: str) -> Login:
    """Return the process's one login for `place`, such as "the project demo" or "gs://bucket"."""
    return Login(place)
