"""The podctl command, which drives a pod over SSH from the user's machine and never imports JAX."""
