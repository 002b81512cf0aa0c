"""Give the user SSH access to a pod's workers as gcloud would, with the same key and user name.

The key goes to the OS Login profile or the pod's own metadata. The project's metadata is never written.
"""

import getpass
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from podctl.home import file_lock, home
from podctl.notices import notify
from podctl.pods.gcp import gcloud
from podctl.pods.gcp.api import GcpApi, backoff
from podctl.pods.gcp.refusals import Refused
from trainer.spec.errors import RequestError, WorkError, first_few
from trainer.spec.text import read_text

_PUBLISH_TRIES = 12

MetadataChange = Callable[[Mapping[str, str]], dict[str, str] | None]  # returns None for no change


class KeyHolder(NamedTuple):
    """A node or an instance, whose metadata can hold SSH keys."""

    name: str
    metadata: Mapping[str, str]
    change: Callable[[MetadataChange], None]  # rereads the metadata first, as the API replaces all of it


def gcloud_key() -> Path:
    return Path.home() / ".ssh" / "google_compute_engine"


def public_key(private: Path) -> str:
    """Return the public key as `TYPE BASE64`. Generate gcloud's key pair if that is the missing one."""
    public = Path(f"{private}.pub")
    with file_lock(home() / "keygen.lock"):
        if private == gcloud_key() and not private.exists() and not public.exists():
            private.parent.mkdir(mode=0o700, exist_ok=True)
            _keygen("-q", "-t", "rsa", "-N", "", "-f", str(private))
            notify(f"Made the SSH key {private}, which gcloud uses too.")
    words = (read_text(public) if public.exists() else _keygen("-y", "-P", "", "-f", str(private))).split()
    if len(words) < 2:
        raise RequestError(
            f"{public} holds no public key.", hint=f"Remove it, and it is read from {private}."
        )
    return " ".join(words[:2])


def _keygen(*arguments: str) -> str:
    try:
        result = subprocess.run(
            ["ssh-keygen", *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
    except FileNotFoundError:
        raise WorkError(
            "This pod needs the `ssh-keygen` command.", hint="Install OpenSSH's client."
        ) from None
    if result.returncode:
        raise RequestError(
            f"Cannot use the SSH key {arguments[-1]}: {result.stderr.strip()}",
            hint="Name another with `podctl pod add NAME --identity KEY`.",
        )
    return result.stdout


class Access:
    def __init__(self, api: GcpApi, holders: Sequence[KeyHolder], chosen_user: str | None) -> None:
        self._api, self._holders, self._chosen_user = api, holders, chosen_user
        self._project = self._project_metadata()
        self._uses_os_login = self.is_on("enable-oslogin")
        self._profile = self._os_login("/loginProfile") if self._uses_os_login else {}

    def is_on(self, switch: str) -> bool:
        """Return whether a metadata flag is true. The pod's value overrides the project's."""
        metadata = self._holders[0].metadata if self._holders else {}
        return {**self._project, **metadata}.get(switch, "").lower() in ("true", "1", "y", "yes")

    @property
    def user(self) -> str:
        accounts = sorted(
            self._profile.get("posixAccounts", []), key=lambda account: not account.get("primary")
        )
        if accounts:
            chosen = [account for account in accounts if account["username"] == self._chosen_user]
            return (chosen or accounts)[0]["username"]
        user = self._chosen_user or getpass.getuser()
        if re.fullmatch(r"\w[\w.-]*", user, re.ASCII):
            return user
        return re.sub(r"[^a-z0-9]", "_", (self._account or user).partition("@")[0].lower())[:32]

    @property
    def _account(self) -> str | None:
        """Return the account's address. Default credentials seldom name it, so fall back to gcloud's."""
        return self._api.login.identity.acts_as or gcloud.setting("core", "account")

    def publish(self, key: str) -> bool:
        """Add the key where the workers look for it, and return whether it was missing."""
        if self._uses_os_login:
            entries = self._profile.get("sshPublicKeys", {}).values()
            known = {" ".join(entry.get("key", "").split()[:2]) for entry in entries}
            if self._profile.get("posixAccounts") and key in known:
                return False
            notify(f"Adding your SSH key to the OS Login profile of {self._account}.")
            self._profile = self._os_login(":importSshPublicKey", {"key": key}).get("loginProfile", {})
            return True
        is_inherited = self._holders[0].metadata.get("block-project-ssh-keys", "").lower() != "true"
        if is_inherited and self._has_key(self._project, key):
            return False
        lacking = [holder for holder in self._holders if not self._has_key(holder.metadata, key)]
        if lacking:
            names = first_few([holder.name for holder in lacking], most=4)
            notify(f"Adding your SSH key to {names}, for the user {self.user}.")
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(lambda holder: self._add_to(holder, key), lacking))
        return bool(lacking)

    def metadata_for_new_vms(self, key: str) -> dict[str, str]:
        """Return metadata that holds the key, so that new VMs need no call each to publish it."""
        if self._uses_os_login or self._has_key(self._project, key):
            return {}
        return self._with_key({}, key) or {}

    def _has_key(self, metadata: Mapping[str, str], key: str) -> bool:
        # Ignore the keys that the Cloud Console adds: they are marked google-ssh, and expire within minutes.
        lines = (line.split() for line in metadata.get("ssh-keys", "").splitlines())
        return any(words[:2] == f"{self.user}:{key}".split() and "google-ssh" not in words for words in lines)

    def _with_key(self, metadata: Mapping[str, str], key: str) -> dict[str, str] | None:
        if self._has_key(metadata, key):
            return None
        lines = [metadata.get("ssh-keys", "").rstrip("\n"), f"{self.user}:{key} {self.user}"]
        return {**metadata, "ssh-keys": "\n".join(filter(None, lines))}

    def _add_to(self, holder: KeyHolder, key: str) -> None:
        for tries, _ in enumerate(backoff(), 1):
            try:
                holder.change(lambda metadata: self._with_key(metadata, key))
                return
            except Refused as refusal:
                if not refusal.is_conflict or tries == _PUBLISH_TRIES:
                    raise

    def _project_metadata(self) -> dict[str, str]:
        try:
            action, path = "read the project's metadata", f"projects/{self._api.project}"
            project = self._api.call_json(action, "GET", path, service="compute")
        except Refused as refusal:
            if refusal.is_transient:  # The project may have OS Login on, which changes the user.
                raise
            return {}  # The Compute Engine API may be off or denied. The pod's own metadata is enough.
        items = project.get("commonInstanceMetadata", {}).get("items", [])
        return {item["key"]: item.get("value", "") for item in items}

    def _os_login(self, call: str, body: object = None) -> dict[str, Any]:
        if not (account := self._account):
            raise RequestError(
                "This pod uses OS Login, and the name of your Google account is not known.",
                hint="Run `gcloud config set account ADDRESS`, or set CLOUDSDK_CORE_ACCOUNT.",
            )
        action, path = f"use the OS Login profile of {account}", f"users/{quote(account, '@')}{call}"
        method, query = "GET" if body is None else "POST", {"projectId": self._api.project}
        return self._api.call_json(action, method, path, query, body, service="oslogin")
