"""Runs beside the trainer on each worker, so that no slow bucket or tracker can ever hold up a step."""
