"""A pod on this machine."""
