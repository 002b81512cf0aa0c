"""What the control node and the trainer share. Nothing here imports JAX."""
