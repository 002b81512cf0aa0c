"""The user's gcloud settings, read from its files: gcloud itself takes a second to start."""

import configparser
import json
import os
from pathlib import Path

from podctl.pods.workers import fingerprint
from trainer.spec.errors import RequestError
from trainer.spec.text import read_text

NO_PROJECT_HINT = "For a TPU in Google Cloud, pass --project, or run `gcloud config set project PROJECT`."
LOGIN_OVERRIDES = ("access_token", "access_token_file", "credential_file_override")
_API_VERSIONS = {
    "tpu": "v2",
    "compute": "compute/v1",
    "oslogin": "v1",
    "iamcredentials": "v1",
    "cloudresourcemanager": "v1",
}


def _folder() -> Path:
    return Path(os.environ.get("CLOUDSDK_CONFIG") or Path.home() / ".config" / "gcloud")


def setting(section: str, name: str) -> str | None:
    """Return what `gcloud config get SECTION/NAME` would print."""
    if value := os.environ.get(f"CLOUDSDK_{section}_{name}".upper()):
        return value
    active = _folder() / "active_config"
    chosen = os.environ.get("CLOUDSDK_ACTIVE_CONFIG_NAME")
    if not chosen and active.is_file():
        chosen = read_text(active).strip()
    path = _folder() / "configurations" / f"config_{chosen or 'default'}"
    if not path.is_file():
        return None
    settings = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        settings.read_string(read_text(path), str(path))
    except configparser.Error as error:
        raise RequestError(
            f"Cannot read gcloud's settings: {' '.join(str(error).split())}", hint="Fix that line."
        ) from None
    return settings.get(section, name, fallback=None) or None


def endpoint(service: str, version: str | None = None) -> str:
    """Return the service's base URL, which ends with `version` or else with the stable version."""
    stable = _API_VERSIONS[service]
    named = os.environ.get("PODCTL_TPU_ENDPOINT") or setting("api_endpoint_overrides", service)
    address = (named or f"{service}.googleapis.com").rstrip("/").removesuffix(f"/{stable}")
    return f"{address if '://' in address else f'https://{address}'}/{version or stable}"


def default_credentials_file() -> Path | None:
    """Return the application default credentials file. Only gcloud ever asks a VM's metadata server."""
    if named := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        return Path(named)
    usual = _folder() / "application_default_credentials.json"
    return usual if usual.is_file() else None


def default_project() -> str | None:
    if project := setting("core", "project") or os.environ.get("GOOGLE_CLOUD_PROJECT"):
        return project
    try:
        fields = json.loads(path.read_bytes()) if (path := default_credentials_file()) else {}
        return fields.get("project_id") or fields.get("quota_project_id")
    except (OSError, ValueError, AttributeError):
        return None


def login_digest() -> str:
    """Return a digest that changes whenever gcloud would act as another account."""
    credentials = [setting("auth", name) for name in ("impersonate_service_account", *LOGIN_OVERRIDES)]
    return fingerprint(_folder(), setting("core", "account"), credentials)


def no_project_error() -> RequestError:
    return RequestError("No Google Cloud project is set.", hint=NO_PROJECT_HINT)
