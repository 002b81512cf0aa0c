"""Connects to a run's runners, reads their state, logs and metrics, and passes requests to them."""
