"""The definitions that podctl and the trainer share. Nothing here imports JAX."""
