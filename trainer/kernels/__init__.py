"""Kernels. Each has a plain `jax.numpy` twin, which is its test oracle and the CPU's path."""
