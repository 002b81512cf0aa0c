"""Who podctl calls Google Cloud as: application default credentials, and failing those, gcloud's login."""

import datetime
import json
import os
import shutil
import subprocess
import warnings
from pathlib import Path
from typing import Any

import google.auth
from google.auth.credentials import AnonymousCredentials, Credentials
from google.auth.exceptions import GoogleAuthError, RefreshError, TransportError

from podctl.pods.cloud import gcloud
from trainer.spec.errors import RequestError

LOGIN_HINT = "Run `gcloud auth login`, or point GOOGLE_APPLICATION_CREDENTIALS at a service account's key."
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_GCLOUD_SECONDS = 60
# gcloud hands out its cached token without its age. A refusal before this time also fetches a new one.
_TOKEN_LIFE = datetime.timedelta(minutes=15)


class GcloudLogin(Credentials):
    """`gcloud auth login` leaves no application default credentials."""

    account: str | None = None

    def refresh(self, request: Any) -> None:
        try:
            answer = subprocess.run(
                ["gcloud", "auth", "print-access-token", "--quiet"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_GCLOUD_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise RefreshError(f"gcloud did not answer: {error}") from None
        words = answer.stdout.split()
        if answer.returncode or not words:
            raise RefreshError(f"gcloud has no login: {' '.join(answer.stderr.split())[:500]}")
        self.token = words[-1]
        self.expiry = datetime.datetime.now(datetime.UTC).replace(tzinfo=None) + _TOKEN_LIFE


class _FromFile(Credentials):
    """Reads the file only when a token is needed, so that a broken one merely gives way to gcloud."""

    account: str | None = None

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def refresh(self, request: Any) -> None:
        try:
            fields = json.loads(self._path.read_bytes())
            with warnings.catch_warnings(action="ignore"):  # about files from strangers; this is the user's
                inner, _ = google.auth.load_credentials_from_dict(fields, _SCOPES, request=request)
            inner.refresh(request)
        except TransportError:
            raise
        except (OSError, ValueError, GoogleAuthError) as error:
            raise RefreshError(f"{self._path} gives no token: {error}") from None
        self.token, self.expiry, self._quota_project_id = inner.token, inner.expiry, inner.quota_project_id
        self.account = getattr(inner, "service_account_email", None) or fields.get("account")


def find_credentials() -> list[Credentials]:
    """In the order to try them."""
    if os.environ.get("PODCTL_TPU_ENDPOINT"):
        return [AnonymousCredentials()]
    path = gcloud.default_credentials_file()
    found = [*([_FromFile(path)] if path else []), *([GcloudLogin()] if shutil.which("gcloud") else [])]
    if not found:
        raise RequestError(
            "There are no Google Cloud credentials: gcloud is not installed, and there are no "
            "application default credentials.",
            hint=LOGIN_HINT,
        )
    return found
