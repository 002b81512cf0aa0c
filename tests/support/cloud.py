"""The Cloud TPU API v2 on loopback, with the few Compute Engine and OS Login calls that logging in takes.

Its nodes are real OpenSSH servers, which accept exactly the keys that the API has been told of.
"""

import base64
import getpass
import itertools
import json
import re
import threading
import time
from collections import deque
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.cli import provisioned
from tests.support.openssh import free_port, make_key, power_off
from tests.support.web import WebServer, as_json

PROJECT, ZONE, OTHER_ZONE = "demo-project", "europe-west4-a", "us-central2-b"
ZONES = ["asia-east1-c", ZONE, OTHER_ZONE]
ACCOUNT = "researcher@example.com"
PAGE_SIZE = 2
_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ABORTED",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}
_NEXT = {
    "ACCEPTED": "WAITING_FOR_RESOURCES",
    "WAITING_FOR_RESOURCES": "PROVISIONING",
    "PROVISIONING": "ACTIVE",
}


class Fault(Exception):
    pass


class Cloud(WebServer):
    """A queued resource moves on by one state each time that it is listed."""

    def __init__(self, podctl, hosts):
        super().__init__()
        self._hosts, self._lock, self._numbers = hosts, threading.RLock(), itertools.count(1)
        self.nodes, self.queued, self.servers, self._operations, self._request_ids = {}, {}, {}, {}, {}
        self.project_metadata, self.os_login_keys, self.os_login_user = {}, [], getpass.getuser()
        self.calls, self.faults = [], deque()  # a fault is (method, end of the path, status, message)
        self.tokens = None  # those accepted, if any is needed
        self.quota, self.capacity, self.is_held, self.busy_zones = 8, True, False, set()
        self.knows_every_zone, self.unreachable, self.key_delay = True, [], 0
        self.python, self.worker_variables = provisioned("pythons/3.8"), {}
        self.port, self.home = free_port(), podctl.folder / "user"
        (self.home / ".ssh").mkdir(parents=True)
        self.key = make_key(self.home / ".ssh/google_compute_engine")
        self.gcloud = self.home / ".config/gcloud"
        self.configure(f"[core]\nproject = {PROJECT}\naccount = {ACCOUNT}\n")
        # Workers take SSH on port 22, which only root may listen on.
        (self.home / "ssh_config").write_text(f"Host 127.*\n Port {self.port}\n")
        podctl.variables.pop("CLOUDSDK_CONFIG", None)
        podctl.variables |= {
            "HOME": str(self.home),
            "PODCTL_TPU_ENDPOINT": self.url,
            "PODCTL_SSH_CONFIG": str(self.home / "ssh_config"),
        }

    def configure(self, text):
        (self.gcloud / "configurations").mkdir(parents=True, exist_ok=True)
        (self.gcloud / "active_config").write_text("work")
        (self.gcloud / "configurations/config_work").write_text(text)

    def add_node(self, name, accelerator="v3-32", workers=2, zone=ZONE, external=True, place=None, **fields):
        """`place` picks the addresses, so that a new node can get those of an old one."""
        path, number = f"projects/{PROJECT}/locations/{zone}/nodes/{name}", next(self._numbers)
        pairs = [
            (f"127.1.{place or number}.{n + 1}", f"127.2.{place or number}.{n + 1}") for n in range(workers)
        ]
        keys = self.home / f"authorized-{number}"
        keys.touch()
        self.servers[path] = [
            self._hosts.server(
                self.python,
                addresses=pair if external else pair[:1],
                port=self.port,
                options=[f'AuthorizedKeysFile "{keys}"'],
                **self.worker_variables,
            )
            for pair in pairs
        ]
        self.nodes[path] = {
            "name": path,
            "id": str(8_000_000_000 + number),
            "acceleratorType": accelerator,
            "state": "READY",
            "health": "HEALTHY",
            "metadata": {},
            "networkEndpoints": [
                {
                    "ipAddress": inner,
                    "port": 8470,
                    **({"accessConfig": {"externalIp": outer}} if external else {}),
                }
                for inner, outer in pairs
            ],
            **fields,
        }
        self.spread_keys()
        return self.nodes[path]

    def preempt(self, node, state="PREEMPTED", request_state="SUSPENDED"):
        with self._lock:
            node.update(state=state, networkEndpoints=[])
            power_off(self.servers[node["name"]])
            if node.get("queuedResource"):
                self.queued[node["queuedResource"]]["state"] = {"state": request_state}

    def remove_node(self, path):
        del self.nodes[path]
        power_off(self.servers.pop(path))

    def live_nodes(self):
        with self._lock:
            return [node for node in self.nodes.values() if node["state"] == "READY"]

    def spread_keys(self):
        """What the guest agent on each VM does."""
        for node in list(self.nodes.values()):
            metadata = {**self.project_metadata, **node["metadata"]}
            if metadata.get("enable-oslogin", "").upper() == "TRUE":
                lines = [f"{self.os_login_user}:{key}" for key in self.os_login_keys]
            else:
                lines = "\n".join(
                    each.get("ssh-keys", "") for each in (self.project_metadata, node["metadata"])
                )
                lines = lines.splitlines()
            own = [line.partition(":")[2] for line in lines if line.startswith(f"{getpass.getuser()}:")]
            (self.home / f"authorized-{int(node['id']) - 8_000_000_000}").write_text("\n".join(own) + "\n")

    def count(self, method, ending=""):
        return sum(called == method and path.endswith(ending) for called, path in self.calls)

    def answer(self, request):
        url = urlsplit(request.path)
        method, path, query = request.command, unquote(url.path), dict(parse_qsl(url.query))
        if path == "/token":
            return self._token(dict(parse_qsl(request.body.decode())))
        with self._lock:
            self.calls.append((method, path))
            try:
                token = request.headers.get("Authorization", "").removeprefix("Bearer ")
                if self.tokens is not None and token not in self.tokens:
                    raise Fault(401, "Request had invalid authentication credentials.")
                if self.faults and self.faults[0][0] == method and path.endswith(self.faults[0][1]):
                    _, _, status, message, *after_the_fact = self.faults.popleft()
                    if after_the_fact:
                        self._route(method, path, query, json.loads(request.body or "{}"))
                    raise Fault(status, message)
                return as_json(self._route(method, path, query, json.loads(request.body or "{}")))
            except Fault as fault:
                status, message = fault.args
                return as_json(
                    {"error": {"code": status, "message": message, "status": _STATUSES[status]}}, status
                )

    def _token(self, form):
        claims = json.loads(base64.urlsafe_b64decode(form["assertion"].split(".")[1] + "=="))
        return as_json({"access_token": f"of-{claims['iss']}", "expires_in": 3600})

    def _route(self, method, path, query, body):
        if path == f"/compute/v1/projects/{PROJECT}":
            items = [{"key": key, "value": value} for key, value in self.project_metadata.items()]
            return {"name": PROJECT, "commonInstanceMetadata": {"items": items}}
        if path.startswith(f"/v1/users/{ACCOUNT}"):
            return self._os_login(method, body)
        match = re.fullmatch(
            r"/v2/(projects/([^/]+)/locations(?:/([^/]+)/(\w+)(?:/([^/:]+))?)?)(?::(\w+))?", path
        )
        if not match:
            raise Fault(404, f"The requested URL {path} was not found on this server.")
        name, project, zone, kind, resource, verb = match.groups()
        if project != PROJECT:
            raise Fault(403, f"Permission denied on resource project {project}.")
        if zone is None:
            return _page("locations", [{"locationId": each} for each in ZONES], query)
        if zone not in ZONES and not (zone == "-" and self.knows_every_zone):
            raise Fault(400, f"Location {zone} is not found or access is unauthorized.")
        store = {"nodes": self.nodes, "queuedResources": self.queued, "operations": self._operations}[kind]
        if resource is None:
            return self._list(kind, store, zone, query) if method == "GET" else self._queue(name, query, body)
        if name not in store:
            raise Fault(404, f"Resource '{name}' was not found")
        if kind == "operations":
            return self._poll(name)
        if verb == "getGuestAttributes" and method == "POST":
            return {"guestAttributes": [_attributes(store[name], n) for n in range(len(self.servers[name]))]}
        if method == "PATCH":
            assert query["updateMask"] == "metadata"
            return self._operation(name, lambda: self._set_metadata(store[name], body.get("metadata", {})))
        if method == "DELETE":
            return self._delete(name, kind, query)
        return store[name]

    def _list(self, kind, store, zone, query):
        found = [value for path, value in sorted(store.items()) if zone in ("-", path.split("/")[3])]
        if kind == "queuedResources" and "pageToken" not in query:
            for resource in found:
                self._advance(resource)
        # As the API does, on some page and not on the last.
        silent = {"unreachable": self.unreachable} if zone == "-" and "pageToken" not in query else {}
        return {**_page(kind, found, query), **silent}

    def _queue(self, parent, query, body):
        if known := self._request_ids.get(query.get("requestId")):
            return known
        name, (spec,) = f"{parent}/{query['queuedResourceId']}", body["tpu"]["nodeSpec"]
        if name in self.queued:
            raise Fault(409, f"Resource '{name}' already exists")
        if not spec["node"].get("runtimeVersion") or spec["parent"] != parent.rpartition("/")[0]:
            raise Fault(400, "A node needs a runtime version, and the parent of its queued resource.")
        if len(self.queued) >= self.quota:
            raise Fault(
                429, f"Quota 'TPUV4sPodPerProjectPerZoneForTPUAPI' exhausted. Limit {self.quota} in zone"
            )
        self.queued[name] = {**body, "name": name, "state": {"state": "ACCEPTED"}}
        self._request_ids[query.get("requestId", object())] = operation = self._operation(name, lambda: None)
        return operation

    def _advance(self, resource):
        state = resource["state"]["state"]
        is_held = self.is_held or resource["name"].split("/")[3] in self.busy_zones
        if state not in _NEXT or (is_held and state == "WAITING_FOR_RESOURCES"):
            return
        resource["state"] = {"state": _NEXT[state]}
        if state == "PROVISIONING" and not self.capacity:
            error = {"code": 8, "message": 'There is no more capacity in the zone "europe-west4-a"'}
            resource["state"] = {"state": "FAILED", "failedData": {"error": error}}
        elif state == "PROVISIONING":
            (spec,) = resource["tpu"]["nodeSpec"]
            slices, node = spec.get("multisliceParams"), spec["node"]
            names = [f"{slices['nodeIdPrefix']}-{n}" for n in range(slices["nodeCount"])] if slices else []
            for name in names or [spec["nodeId"]]:
                self.add_node(
                    name,
                    node["acceleratorType"],
                    workers=int(node["acceleratorType"].partition("-")[2]) // 8,
                    zone=resource["name"].split("/")[3],
                    external=node.get("networkConfig", {}).get("enableExternalIps", False),
                    metadata=dict(node.get("metadata", {})),
                    queuedResource=resource["name"],
                    multisliceNode=bool(slices),
                    schedulingConfig={"spot": "spot" in resource},
                    **{key: node[key] for key in ("labels", "runtimeVersion", "tags") if key in node},
                )

    def _delete(self, name, kind, query):
        if kind == "nodes":
            return self._operation(name, lambda: self.remove_node(name))
        state = self.queued[name]["state"]["state"]
        if state in ("PROVISIONING", "SUSPENDING") or (state == "ACTIVE" and query.get("force") != "true"):
            raise Fault(400, f"DeleteQueuedResource is not supported when state is {state}")
        self.queued[name]["state"] = {"state": "DELETING"}

        def delete():
            for path in [path for path, node in self.nodes.items() if node.get("queuedResource") == name]:
                self.remove_node(path)
            del self.queued[name]

        return self._operation(name, delete)

    def _set_metadata(self, node, metadata):
        node["metadata"] = metadata
        self._spread_keys_in_time()

    def _spread_keys_in_time(self):
        if self.key_delay:
            timer = threading.Timer(self.key_delay, self.spread_keys)
            timer.daemon = True
            timer.start()
        else:
            self.spread_keys()

    def _os_login(self, method, body):
        if method == "POST":
            self.os_login_keys.append(body["key"])
            self._spread_keys_in_time()
        accounts = [{"username": "of_another_project"}, {"primary": True, "username": self.os_login_user}]
        profile = {
            "posixAccounts": accounts if self.os_login_keys else [],
            "sshPublicKeys": {str(n): {"key": key} for n, key in enumerate(self.os_login_keys)},
        }
        return {"loginProfile": profile} if method == "POST" else profile

    def _operation(self, target, effect):
        """It takes effect, and is done, at its second poll."""
        name = "/".join([*target.split("/")[:4], "operations", f"operation-{time.time_ns()}"])
        self._operations[name] = [effect, lambda: None]
        return {"name": name, "done": False}

    def _poll(self, name):
        if self._operations[name]:
            self._operations[name].pop()()
        if self._operations[name]:
            return {"name": name, "done": False}
        return {
            "name": name,
            "done": True,
            "response": {"@type": "type.googleapis.com/google.protobuf.Empty"},
        }


def _page(kind, items, query):
    start = int(query.get("pageToken", 0))
    more = {"nextPageToken": str(start + PAGE_SIZE)} if start + PAGE_SIZE < len(items) else {}
    return {kind: items[start : start + PAGE_SIZE], **more}


def _attributes(node, worker):
    item = {"namespace": "deviceInfo", "key": "hostname", "value": f"t1v-n-{node['id']}-w-{worker}"}
    return {"queryPath": "deviceInfo/", "queryValue": {"items": [item]}}
