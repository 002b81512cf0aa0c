"""As much of the Hugging Face Hub's protocol as it takes to stream one data set and fetch a model."""

import hashlib
import json
import re
from collections import Counter
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.web import WebServer, as_json, ranged

NAME = "demo/corpus"
CARD = b"""---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/train-*}
  - {split: validation, path: en/validation-*}
---
"""


def _error(status, code):
    return (
        status,
        {"X-Error-Code": code, "Content-Type": "application/json"},
        json.dumps({"error": code}).encode(),
    )


class Hub(WebServer):
    def __init__(self, token=None, name=NAME, models=()):
        super().__init__()
        self.name, self.models = name, dict(models)
        self.token, self.commits, self.head = token, {}, None
        self.bytes_served = Counter()

    def commit(self, files):
        self.head = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[self.head] = {"README.md": CARD, **files}

    def answer(self, request):
        url = urlsplit(request.path)
        if (model := re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.*)", url.path)) and model[
            1
        ] in self.models:
            if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
                return _error(401, "GatedRepo")
            content = self.models[model[1]].get(model[2])
            return (
                self._file(request, "a" * 40, model[2], content) if content else _error(404, "EntryNotFound")
            )
        match = re.fullmatch(
            r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", unquote(url.path)
        )
        if not match or match[1] != self.name:
            return _error(404, "RepoNotFound")
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            return _error(401, "GatedRepo")
        _, action, revision, path = match.groups()
        commit = self.head if revision in (None, "main") else revision
        if commit not in self.commits:
            return _error(404, "RevisionNotFound")
        files = self.commits[commit]
        entries = {name: {"type": "file", "size": len(content)} for name, content in files.items()}
        entries |= {
            name.rpartition("/")[0]: {"type": "directory", "size": 0} for name in files if "/" in name
        }
        listing = [{"path": name, "oid": commit, **entry} for name, entry in entries.items()]
        if action in (None, "revision"):
            return as_json(
                {"id": self.name, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            )
        if action == "paths-info":
            wanted = parse_qs(request.body.decode())["paths"]
            return as_json([entry for entry in listing if entry["path"] in wanted])
        if action == "tree" and (not path or entries.get(path, {}).get("type") == "directory"):
            is_recursive = "recursive=true" in url.query.lower()
            below = [entry for entry in listing if entry["path"].startswith(f"{path}/".lstrip("/"))]
            return as_json(
                [entry for entry in below if is_recursive or entry["path"].rpartition("/")[0] == path]
            )
        if action == "resolve" and path in files:
            return self._file(request, commit, path, files[path])
        return _error(404, "EntryNotFound")

    def _file(self, request, commit, path, content):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        status, headers, part = ranged(request, content, headers)
        if request.command == "GET":
            self.bytes_served[path] += len(part)
        return status, headers, part
