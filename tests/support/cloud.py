"""The Cloud TPU API v2 on loopback, with Compute Engine (`compute.py`) and OS Login beside it.

Its nodes are real OpenSSH servers, which accept exactly the keys that the API has been told of. Requests
must parse under the schema of Google's own client. Every reply holds things that no client knows yet.

Its VMs listen on 127.x addresses other than 127.0.0.1, which Linux has and macOS lacks.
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

from google.protobuf.json_format import ParseError

from tests.support.cli import provisioned
from tests.support.compute import ComputeEngine, Fault
from tests.support.openssh import free_port, make_key, power_off
from tests.support.web import WebServer, as_json

PROJECT, ZONE, OTHER_ZONE = "demo-project", "europe-west4-a", "us-central2-b"
ZONES = ["asia-east1-c", ZONE, OTHER_ZONE]
OTHER_PROJECT, ZONE_WITHOUT_TPUS = "other-project", "europe-north1-a"
ACCOUNT = "researcher@example.com"
PAGE_SIZE = 2
_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ABORTED",
    412: "FAILED_PRECONDITION",
    408: "DEADLINE_EXCEEDED",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}
_NEXT = {"ACCEPTED": "WAITING_FOR_RESOURCES", "WAITING_FOR_RESOURCES": "PROVISIONING"}
_MAPS = ("metadata", "labels", "sshPublicKeys")
_UNKNOWN_TYPE = {"@type": "type.googleapis.com/some.Unknown", "kind": "AN_ENUM_OF_THE_FUTURE"}
_COMPUTE = "/compute/v1/"
_DISABLED = {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": "SERVICE_DISABLED"}
NO_CAPACITY = {"code": 8, "message": 'There is no more capacity in the zone "europe-west4-a"'}
_NO_ADDRESSES = {"code": 8, "message": "You have reached IN_USE_ADDRESSES limit. [EID: 0x1f2e]"}


class Cloud(WebServer):
    """A queued resource moves on by one state each time that it is listed."""

    def __init__(self, podctl, hosts):
        super().__init__()
        self._hosts, self.lock, self.numbers = hosts, threading.RLock(), itertools.count(1)
        self.nodes, self.queued, self.servers, self._operations, self._request_ids = {}, {}, {}, {}, {}
        self.project_metadata, self.os_login_keys, self.os_login_user = {}, [], getpass.getuser()
        self.compute, self.disabled_apis = ComputeEngine(self, PROJECT, [*ZONES, ZONE_WITHOUT_TPUS]), set()
        self.calls, self.faults = [], deque()  # (method, end of the path, status, message, maybe a reason)
        self.tokens = None  # those accepted, if any is needed
        self.read_only_tokens, self.callers = set(), []  # the token of each of `calls`
        self.delegations = {}  # service account: the tokens that may act as it
        self.permissions = {}  # token: all that it may do in the project, if that is not everything
        self.is_login_expired = False  # as an organisation's is after 16 hours
        self.alpha_fields = {}  # path: the fields of that resource which only v2alpha1 shows
        self.quota, self.is_held, self.busy_zones = 8, False, set()
        self.failure, self.slices_before_failure, self._failing = None, 0, {}  # if provisioning fails
        self.address_quota, self.has_guest_attributes, self.published_keys = 64, True, {}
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

    def add_node(
        self,
        name,
        accelerator="v3-32",
        workers=2,
        zone=ZONE,
        external=True,
        place=None,
        project=PROJECT,
        **fields,
    ):
        """`place` picks the addresses, so that a new node can get those of an old one."""
        path, number = f"projects/{project}/locations/{zone}/nodes/{name}", next(self.numbers)
        pairs = [
            (f"127.1.{place or number}.{n + 1}", f"127.2.{place or number}.{n + 1}") for n in range(workers)
        ]
        self.servers[path] = [self.boot(number, pair if external else pair[:1]) for pair in pairs]
        self.publish_host_keys(path)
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

    def boot(self, number, addresses, home=None):
        """A VM that lets in whom `authorize` names for this number."""
        keys = self.home / f"authorized-{number}"
        keys.touch()
        options = [f'AuthorizedKeysFile "{keys}"']
        return self._hosts.server(self.python, home, addresses, self.port, options, **self.worker_variables)

    def publish_host_keys(self, path):
        """What the guest agent on each VM does when it boots."""
        self.published_keys[path] = [
            server.host_key.with_suffix(".pub").read_text().split()[:2] for server in self.servers[path]
        ]

    def preempt(self, node, state="PREEMPTED", request_state="SUSPENDED"):
        with self.lock:
            node.update(state=state, networkEndpoints=[])
            power_off(self.servers[node["name"]])
            if node.get("queuedResource"):
                self.queued[node["queuedResource"]]["state"] = {"state": request_state}

    def remove_node(self, path):
        del self.nodes[path]
        power_off(self.servers.pop(path))

    def live_nodes(self):
        with self.lock:
            return [node for node in self.nodes.values() if node["state"] == "READY"]

    def spread_keys(self):
        for node in list(self.nodes.values()):
            self.authorize(int(node["id"]) - 8_000_000_000, node["metadata"])
        self.compute.spread_keys()

    def authorize(self, number, metadata):
        """What the guest agent on each VM does."""
        if {**self.project_metadata, **metadata}.get("enable-oslogin", "").upper() == "TRUE":
            lines = [f"{self.os_login_user}:{key}" for key in self.os_login_keys]
        else:
            lines = "\n".join(
                each.get("ssh-keys", "") for each in (self.project_metadata, metadata)
            ).splitlines()
        own = [line.partition(":")[2] for line in lines if line.startswith(f"{getpass.getuser()}:")]
        (self.home / f"authorized-{number}").write_text("\n".join(own) + "\n")

    def count(self, method, ending=""):
        return sum(called == method and path.endswith(ending) for called, path in self.calls)

    def answer(self, request):
        url = urlsplit(request.path)
        method, path, query = request.command, unquote(url.path), dict(parse_qsl(url.query))
        if path == "/token":
            return self._token(dict(parse_qsl(request.body.decode())))
        with self.lock:
            token = request.headers.get("Authorization", "").removeprefix("Bearer ")
            self.calls.append((method, path))
            self.callers.append(token)
            try:
                if path.endswith(":generateAccessToken"):
                    return _reply(self._impersonate(path, token, json.loads(request.body)))
                if self.tokens is not None and token not in {*self.tokens, *self.read_only_tokens}:
                    raise Fault(401, "Request had invalid authentication credentials.")
                if token in self.read_only_tokens and method in ("DELETE", "PATCH"):
                    raise Fault(403, f"Permission 'tpu.nodes.{method.lower()}' denied on '{path[4:]}'")
                if path.endswith(":testIamPermissions"):
                    return _reply(self._test_permissions(token, json.loads(request.body)["permissions"]))
                if self.permissions.get(token) == set():
                    raise Fault(403, f"Permission denied on '{path}'", "forbidden")
                if self.faults and self.faults[0][0] == method and path.endswith(self.faults[0][1]):
                    _, _, status, message, *more = self.faults.popleft()
                    if "after the fact" in more:
                        self._route(method, path, query, json.loads(request.body or "{}"))
                    raise Fault(status, message, *(each for each in more if each != "after the fact"))
                reply = self._route(method, path, query, json.loads(request.body or "{}"))
                return as_json(reply) if path.startswith(_COMPUTE) else _reply(reply)
            except Fault as fault:
                return error_reply(*fault.args)

    def _test_permissions(self, token, asked):
        if "Cloud Resource Manager API" in self.disabled_apis:
            raise Fault(403, "Cloud Resource Manager API has not been used in project 1.", None, _DISABLED)
        granted = [name for name in asked if name in self.permissions.get(token, asked)]
        return {"permissions": granted} if granted else {}

    def expire_login(self):
        """The tokens that were given out end too, as they would within the hour."""
        self.is_login_expired, self.tokens = True, set()

    def _token(self, form):
        if self.is_login_expired:
            description = "reauth related error (invalid_rapt)"
            return as_json({"error": "invalid_grant", "error_description": description}, 400)
        claims = json.loads(base64.urlsafe_b64decode(form["assertion"].split(".")[1] + "=="))
        return as_json({"access_token": f"of-{claims['iss']}", "expires_in": 3600})

    def _impersonate(self, path, token, body):
        """Each account of the chain must be allowed to act as the next."""
        for name in [*(body.get("delegates") or ()), path.removeprefix("/v1/").rpartition(":")[0]]:
            account = re.fullmatch(r"projects/-/serviceAccounts/(.+)", name)[1]
            if token not in self.delegations.get(account, ()):
                raise Fault(403, "Permission 'iam.serviceAccounts.getAccessToken' denied on resource.")
            token = f"of-{account}"
        return {"accessToken": token, "expireTime": "2100-01-01T00:00:00Z"}

    def _route(self, method, path, query, body):
        for api, start in (("Compute Engine API", _COMPUTE), ("Cloud TPU API", "/v2/")):
            if path.startswith(start) and api in self.disabled_apis:
                message = f"{api} has not been used in project 123456789 before or it is disabled."
                raise Fault(
                    403, message, *(["accessNotConfigured"] if start == _COMPUTE else [None, _DISABLED])
                )
        if path.startswith(_COMPUTE):
            if (project := path.split("/")[4]) not in (PROJECT, OTHER_PROJECT):
                raise Fault(
                    403, f"Required 'compute.projects.get' permission for 'projects/{project}'", "forbidden"
                )
            return self.compute.answer(method, path.removeprefix(_COMPUTE), query, body)
        if path.startswith("/v2alpha1/") and method == "GET":
            name = path.removeprefix("/v2alpha1/")
            return self._route(method, f"/v2/{name}", query, body) | self.alpha_fields.get(name, {})
        if path.startswith("/v1/users/"):
            return self._os_login(method, body)
        match = re.fullmatch(
            r"/v2/(projects/([^/]+)/locations(?:/([^/]+)/(\w+)(?:/([^/:]+))?)?)(?::(\w+))?", path
        )
        if not match:
            raise Fault(404, f"The requested URL {path} was not found on this server.")
        name, project, zone, kind, resource, verb = match.groups()
        if project not in (PROJECT, OTHER_PROJECT):
            raise Fault(403, f"Permission denied on resource project {project}.")
        if zone is None:
            return _page("locations", [{"locationId": each} for each in ZONES], query)
        if zone not in ZONES and not (zone == "-" and self.knows_every_zone):
            raise Fault(403, f"Location {zone} is not found or access is unauthorized.")
        store = {"nodes": self.nodes, "queuedResources": self.queued, "operations": self._operations}[kind]
        if resource is None:
            return (
                self._list(kind, store, project, zone, query)
                if method == "GET"
                else self._queue(name, query, body)
            )
        if name not in store:
            raise Fault(404, f"Resource '{name}' was not found")
        if kind == "operations":
            return self._poll(name)
        if verb == "getGuestAttributes" and method == "POST":
            if not self.has_guest_attributes:
                raise Fault(400, "Guest attributes are disabled for this project.")
            keys = enumerate(self.published_keys[name])
            return {"guestAttributes": [_attributes(store[name], worker, key) for worker, key in keys]}
        if method == "PATCH":
            assert query["updateMask"] == "metadata"
            _check_schema("Node", body)
            return self._operation(name, "update", lambda: self._set_metadata(store[name], body["metadata"]))
        if method == "DELETE":
            return self._delete(name, kind, query)
        return store[name]

    def _list(self, kind, store, project, zone, query):
        start = f"projects/{project}/locations/{'' if zone == '-' else f'{zone}/'}"
        found = [value for path, value in sorted(store.items()) if path.startswith(start)]
        if kind == "queuedResources" and "pageToken" not in query:
            for resource in found:
                self._advance(resource)
        # As the API does, on some page and not on the last.
        silent = {"unreachable": self.unreachable} if zone == "-" and "pageToken" not in query else {}
        return {**_page(kind, found, query), **silent}

    def _queue(self, parent, query, body):
        if known := self._request_ids.get(query.get("requestId")):
            return known
        _check_schema("QueuedResource", body)
        name, (spec,) = f"{parent}/{query['queuedResourceId']}", body["tpu"]["nodeSpec"]
        if name in self.queued:
            raise Fault(409, f"Resource '{name}' already exists")
        if not spec["node"].get("runtimeVersion") or spec["parent"] != parent.rpartition("/")[0]:
            raise Fault(400, "A node needs a runtime version, and the parent of its queued resource.")
        if "multisliceParams" in spec and spec["node"]["acceleratorType"].startswith(("v2", "v3")):
            raise Fault(400, "Request contains an invalid argument.")
        if not re.fullmatch(
            rf"|\w+/[^/]+/locations/{parent.split('/')[3]}/reservations/[^/]+",
            body.get("reservationName", ""),
        ):
            raise Fault(400, "The reservation is not one of this zone.")
        if len(self.queued) >= self.quota:
            raise Fault(
                429, f"Quota 'TPUV4sPodPerProjectPerZoneForTPUAPI' exhausted. Limit {self.quota} in zone"
            )
        self.queued[name] = {**body, "name": name, "state": {"state": "ACCEPTED"}}
        operation = self._operation(name, "create", lambda: None)
        self._request_ids[query.get("requestId", object())] = operation
        return operation

    def _advance(self, resource):
        state = resource["state"]["state"]
        is_held = self.is_held or resource["name"].split("/")[3] in self.busy_zones
        if failure := self._failing.pop(resource["name"], None):
            resource["state"] = {"state": "FAILED", "failedData": {"error": failure}}
        elif state == "PROVISIONING":
            self._provision(resource)
        elif state in _NEXT and not (is_held and state == "WAITING_FOR_RESOURCES"):
            resource["state"] = {"state": _NEXT[state]}

    def _provision(self, resource):
        """A request that cannot be filled is SUSPENDING before it is FAILED."""
        (spec,) = resource["tpu"]["nodeSpec"]
        slices, node = spec.get("multisliceParams"), spec["node"]
        names = [f"{slices['nodeIdPrefix']}-{n}" for n in range(slices["nodeCount"])] if slices else []
        names, workers = names or [spec["nodeId"]], int(node["acceleratorType"].partition("-")[2]) // 8
        is_external = node.get("networkConfig", {}).get("enableExternalIps", False)
        failure = _NO_ADDRESSES if is_external * workers * len(names) > self.address_quota else self.failure
        resource["state"] = {"state": "SUSPENDING" if failure else "ACTIVE"}
        self._failing[resource["name"]] = failure
        for name in names[: self.slices_before_failure if failure else None]:
            self.add_node(
                name,
                node["acceleratorType"],
                workers=workers,
                zone=resource["name"].split("/")[3],
                external=is_external,
                metadata=dict(node.get("metadata", {})),
                queuedResource=resource["name"],
                multisliceNode=bool(slices),
                schedulingConfig={"spot": "spot" in resource},
                **{
                    key: node[key]
                    for key in ("labels", "runtimeVersion", "tags", "bootDiskConfig")
                    if key in node
                },
            )

    def _delete(self, name, kind, query):
        if kind == "nodes":
            return self._operation(name, "delete", lambda: self.remove_node(name))
        state = self.queued[name]["state"]["state"]
        if state in ("PROVISIONING", "SUSPENDING") or (state == "ACTIVE" and query.get("force") != "true"):
            raise Fault(400, f"DeleteQueuedResource is not supported when state is {state}")
        self.queued[name]["state"] = {"state": "DELETING"}

        def delete():
            for path in [path for path, node in self.nodes.items() if node.get("queuedResource") == name]:
                self.remove_node(path)
            del self.queued[name]

        return self._operation(name, "delete", delete)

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

    def _operation(self, target, verb, effect):
        """It takes effect, and is done, at its second poll."""
        name = "/".join([*target.split("/")[:4], "operations", f"operation-{time.time_ns()}"])
        metadata = {
            "@type": "type.googleapis.com/google.cloud.common.OperationMetadata",
            "createTime": "2026-01-01T00:17:05.742546311Z",
            "target": target,
            "verb": verb,
            "cancelRequested": False,
            "apiVersion": "v2",
        }
        operation = {"name": name, "metadata": metadata, "done": False}
        self._operations[name] = operation, [effect, lambda: None]
        return operation

    def _poll(self, name):
        operation, steps = self._operations[name]
        if steps:
            steps.pop()()
        if steps:
            return operation
        target, response = (
            operation["metadata"]["target"],
            {"@type": "type.googleapis.com/google.protobuf.Empty"},
        )
        for kind, store in (("Node", self.nodes), ("QueuedResource", self.queued)):
            if target in store:
                response = {"@type": f"type.googleapis.com/google.cloud.tpu.v2.{kind}", **store[target]}
        return {**operation, "done": True, "response": response}


def error_reply(status, message, reason=None, *details):
    """Compute Engine gives a `reason`."""
    error = {"code": status, "message": message, "status": _STATUSES[status], "details": list(details)}
    errors = {"errors": [{"message": message, "domain": "global", "reason": reason}]} if reason else {}
    return _reply({"error": error | errors}, status)


def _reply(value, status=200):
    return as_json(_with_unknowns(value), status)


def _with_unknowns(value):
    """A field and an `Any` in every message, details in every error, and enum values in every node."""
    if isinstance(value, list):
        return list(map(_with_unknowns, value))
    if not isinstance(value, dict):
        return value
    added = {"addedNextYear": _UNKNOWN_TYPE}
    if "code" in value:
        added["details"] = [_UNKNOWN_TYPE, *value.get("details", ())]
    if "networkEndpoints" in value:
        added |= {
            "apiVersion": "V9",
            "symptoms": [{"symptomType": 99}],
            "upcomingMaintenance": {"type": "NEW"},
        }
    return {key: inner if key in _MAPS else _with_unknowns(inner) for key, inner in value.items()} | added


def _check_schema(kind, body):
    """As Google's front end does. The API has `bootDiskConfig`, which the client lacks."""
    from google.cloud import tpu_v2

    body = json.loads(json.dumps(body))
    for spec in body.get("tpu", {}).get("nodeSpec", ()):
        spec["node"].pop("bootDiskConfig", None)
    try:
        getattr(tpu_v2, kind).from_json(json.dumps(body))
    except ParseError as error:
        raise Fault(400, f"Invalid JSON payload received. {error}") from None


def _page(kind, items, query):
    start = int(query.get("pageToken", 0))
    more = {"nextPageToken": str(start + PAGE_SIZE)} if start + PAGE_SIZE < len(items) else {}
    return {kind: items[start : start + PAGE_SIZE], **more}


def _attributes(node, worker, host_key):
    items = [
        {"namespace": "deviceInfo", "key": "hostname", "value": f"t1v-n-{node['id']}-w-{worker}"},
        {"namespace": "hostkeys", "key": host_key[0], "value": host_key[1]},
    ]
    return {"queryValue": {"items": items}}
