"""From a pod's reference to its workers."""

# The name that `pod.json` stores for each kind of pod, and the module that defines its `KIND`.
# The kinds are asked for a pod's name in this order.
KINDS = {
    "local": "podctl.pods.local.kind",
    "hosts": "podctl.pods.hosts.kind",
    "cloud": "podctl.pods.gcp.tpu_api.kind",
    "compute": "podctl.pods.gcp.compute.kind",
}
CLOUD_KINDS = ("cloud", "compute")
