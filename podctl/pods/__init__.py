"""From a pod's reference to its workers."""

# Each is a subpackage, whose `kind.py` has its `KIND`. They are asked for a name in this order.
CLOUD_KINDS = ("cloud", "compute")
KINDS = ("local", "hosts", *CLOUD_KINDS)
