"""The parts of the Cloud TPU API's JSON (v2) that podctl uses."""

from typing import Annotated

from podctl.pods.gcp.api import UNKNOWN, GuestAttributes, Message, Paged, nested, open_enum

_NODE_STATES = open_enum(
    *("CREATING", "READY", "RESTARTING", "REIMAGING", "DELETING", "REPAIRING", "STOPPED", "STOPPING"),
    *("STARTING", "PREEMPTED", "TERMINATED", "HIDING", "HIDDEN", "UNHIDING"),
)
_HEALTH = open_enum("HEALTHY", "TIMEOUT", "UNHEALTHY_TENSORFLOW", "UNHEALTHY_MAINTENANCE")
_QUEUE_STATES = open_enum(
    *("CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE", "FAILED", "SUSPENDING"),
    *("SUSPENDED", "DELETING"),
)


class Resource(Message):
    name: str = ""  # projects/PROJECT/locations/ZONE/KIND/SHORT_NAME

    @property
    def short_name(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def zone(self) -> str:
        return self.name.split("/")[3]


class Status(Message):
    code: int = 0  # a gRPC status code
    message: str = ""


class Operation(Resource):
    done: bool = False
    error: Status | None = None


class NetworkConfig(Message):
    network: str = ""
    subnetwork: str = ""
    enable_external_ips: bool = False
    can_ip_forward: bool = False
    queue_count: int = 0


class ServiceAccount(Message):
    email: str = ""
    scope: list[str] = []


class AttachedDisk(Message):
    source_disk: str = ""
    mode: str | int = 0


class ShieldedInstanceConfig(Message):
    enable_secure_boot: bool = False


class CustomerEncryptionKey(Message):
    kms_key_name: str = ""


class BootDiskConfig(Message):
    customer_encryption_key: CustomerEncryptionKey | None = None


class NodeConfig(Message):
    """The fields of a node that its creator chooses. The service fills in the rest of a `Node`."""

    description: str = ""
    accelerator_type: str = ""
    runtime_version: str = ""
    network_config: NetworkConfig | None = None
    network_configs: list[NetworkConfig] = []
    service_account: ServiceAccount | None = None
    labels: dict[str, str] = {}
    metadata: dict[str, str] = {}
    tags: list[str] = []
    data_disks: list[AttachedDisk] = []
    shielded_instance_config: ShieldedInstanceConfig | None = None
    boot_disk_config: BootDiskConfig | None = None


class NetworkEndpoint(Message):
    ip_address: str = ""
    external_ip: str = nested("access_config", "external_ip", default="")


class SchedulingConfig(Message):
    preemptible: bool = False
    spot: bool = False
    reserved: bool = False


class Node(NodeConfig, Resource):
    """A node of the Cloud TPU API, which is one slice."""

    id: int = 0
    state: Annotated[str, _NODE_STATES] = UNKNOWN
    health: Annotated[str, _HEALTH] = UNKNOWN
    health_description: str = ""
    scheduling_config: SchedulingConfig = SchedulingConfig.model_construct()
    network_endpoints: list[NetworkEndpoint] = []
    queued_resource: str = ""
    multislice_node: bool = False

    @property
    def worker_endpoints(self) -> list[NetworkEndpoint]:
        """Return one endpoint for each worker. The API lists a worker once for each network that it is on."""
        return self.network_endpoints[:: max(len(self.network_configs), 1)]


class MultisliceParams(Message):
    node_count: int = 0
    node_id_prefix: str = ""


class NodeSpec(Message):
    parent: str = ""
    node_id: str = ""
    multislice_params: MultisliceParams = MultisliceParams.model_construct()
    node: NodeConfig = NodeConfig.model_construct()


class Tpu(Message):
    node_spec: list[NodeSpec] = []


class Capacity(Message):
    """The kind of capacity that a request asks for. If no field is set, it is on demand."""

    spot: Message | None = None
    guaranteed: Message | None = None
    reservation_name: str = ""


class QueuedResource(Capacity, Resource):
    tpu: Tpu = Tpu.model_construct()
    current_state: Annotated[str, _QUEUE_STATES] = nested("state", "state", default=UNKNOWN)
    failure: Status = nested("state", "failed_data", "error", default=Status.model_construct())

    @property
    def pods(self) -> dict[str, NodeSpec]:
        """Return the request's node specifications, by the name of the pod that each creates."""
        return {
            spec.node_id or spec.multislice_params.node_id_prefix or self.short_name: spec
            for spec in self.tpu.node_spec
        }


class AlphaScheduling(Message):
    provisioning_model: str | int = ""
    reservation_name: str = ""


class AlphaTerms(AlphaScheduling):
    """The terms of a queued resource or of a node that v2alpha1 shows and v2 leaves out."""

    best_effort: Message | None = None
    is_reserved: bool = nested("guaranteed", "reserved", default=False)
    scheduling_config: AlphaScheduling = AlphaScheduling.model_construct()


class Location(Message):
    location_id: str = ""


class Page(Paged):
    """One page from a listing of nodes, queued resources or locations."""

    nodes: list[Node] = []
    queued_resources: list[QueuedResource] = []
    locations: list[Location] = []
    unreachable: list[str] = []


class WorkersAttributes(Message):
    guest_attributes: list[GuestAttributes] = []
