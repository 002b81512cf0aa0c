"""The JAX trainer that runs on every worker. It also runs alone, as `python -m trainer RECIPE`."""
