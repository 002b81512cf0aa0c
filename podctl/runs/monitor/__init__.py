"""Reads a run's state, logs and metrics from its runners and its folder. It writes and stops nothing."""
