"""The kinds of pod, and the code that resolves a pod's name to its workers."""

# This maps the kind that `pod.json` stores to the module that defines its `KIND`. A pod's name is looked up
# in this order.
KINDS = {
    "local": "podctl.pods.local",
    "hosts": "podctl.pods.hosts",
    "cloud": "podctl.pods.gcp.tpu_api.lifecycle",
    "compute": "podctl.pods.gcp.compute.lifecycle",
}
CLOUD_KINDS = ("cloud", "compute")
