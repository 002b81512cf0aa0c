"""Kernels. Each has a `jax.numpy` reference implementation, which is its test oracle and the CPU's path."""
