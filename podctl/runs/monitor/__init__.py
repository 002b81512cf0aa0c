"""Look at a run: its state, logs and metrics. Nothing here changes a run."""
