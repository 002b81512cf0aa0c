"""From a pod's reference to its workers."""

# The name that `pod.json` stores for each kind of pod, and the module that defines its `KIND`.
# The kinds are asked for a pod's name in this order.
KINDS = {
    "local": "podctl.pods.local",
    "hosts": "podctl.pods.hosts",
    "cloud": "podctl.pods.gcp.tpu_api.lifecycle",
    "compute": "podctl.pods.gcp.compute.lifecycle",
}
CLOUD_KINDS = ("cloud", "compute")
