"""The work that `podctl plan` does with JAX: tracing and compiling a train step, without a TPU."""
