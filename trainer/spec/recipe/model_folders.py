"""Read the small files of a published model without the trainer's libraries."""

import json
import os
from typing import Any
from urllib.parse import quote

from trainer.spec.errors import RequestError, WorkError
from trainer.spec.storage.store import Store

TOKEN_HINT = "For a private or gated one, accept its terms on the Hub, and set HF_TOKEN where you run podctl."
_HUB_SECONDS = 30
MAX_JSON_BYTES = 4 << 20


class StoredFolder:
    def __init__(self, name: str, store: Store) -> None:
        self.name, self._store = name, store

    def read(self, file: str) -> bytes | None:
        return self._store.read(file)

    def has(self, file: str) -> bool:
        return file in self._store.sizes("")


class HubFolder:
    """A model on the Hub. The first file that is found pins the commit in `name`, for all later reads."""

    def __init__(self, name: str) -> None:
        self.name, self._is_pinned = name, False

    def read(self, file: str) -> bytes | None:
        return response.content if (response := self._request("GET", file)) else None

    def has(self, file: str) -> bool:
        return bool(self._request("HEAD", file))

    def _request(self, method: str, file: str) -> Any:
        import requests

        repository, _, revision = self.name.partition("@")
        hub = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        token = os.environ.get("HF_TOKEN", "").strip()
        revision = revision or "main"
        try:
            response = requests.request(
                method,
                f"{hub}/{repository}/resolve/{quote(revision, safe='')}/{file}",
                headers={"Authorization": f"Bearer {token}"} if token else {},
                timeout=_HUB_SECONDS,
            )
        except (requests.RequestException, UnicodeError) as error:
            raise WorkError(
                f"Cannot reach the Hub for {repository} ({type(error).__name__}).",
                hint="Check your network, or name a folder that holds the model.",
            ) from None
        code = response.headers.get("X-Error-Code")
        if response.status_code == 404 and code in ("EntryNotFound", None):  # A mirror may give no code.
            return None
        if not response.ok:
            raise _refusal(self.name, response.status_code, code, bool(token))
        if not self._is_pinned:
            commits = (hop.headers.get("X-Repo-Commit") for hop in (*response.history, response))
            self.name, self._is_pinned = f"{repository}@{next(filter(None, commits), revision)}", True
        return response


ModelFolder = StoredFolder | HubFolder


def _refusal(name: str, status: int, code: str | None, has_token: bool) -> Exception:
    if code == "GatedRepo":
        state = "HF_TOKEN does not give access to it" if has_token else "HF_TOKEN is not set"
        return RequestError(f"the model {name} is gated, and {state}.", hint=TOKEN_HINT)
    if code == "RevisionNotFound":
        return RequestError(f"{name} names a revision that does not exist.", hint="Check what follows the @.")
    if status in (401, 403, 404):
        return RequestError(
            f"{name} is no folder here, and is not on the Hub, or is private.",
            hint=f"Check the name. {TOKEN_HINT}",
        )
    return WorkError(f"The Hub answered {status} for {name}.", hint="Try again later.")


def read_json(folder: ModelFolder, file: str) -> dict[str, Any] | None:
    content = folder.read(file)
    return None if content is None else parse_json(content, f"{folder.name}/{file}")


def parse_json(content: bytes, place: str) -> dict[str, Any]:
    if len(content) > MAX_JSON_BYTES:
        raise RequestError(f"{place} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB.")
    try:
        if isinstance(value := json.loads(content), dict):
            return value
        problem = ": it should be an object"
    except json.JSONDecodeError as error:
        problem = f":{error.lineno}: {error.msg}"
    except (ValueError, RecursionError):
        problem = ": it is not JSON, or is nested too deeply"
    raise RequestError(f"{place}{problem}.", hint="Restore that file.")
