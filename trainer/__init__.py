"""The JAX trainer that runs on every worker. Also usable alone: `python -m trainer RECIPE`."""
