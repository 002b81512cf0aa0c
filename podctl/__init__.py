"""The control node: drives a pod over SSH, and never imports JAX."""
