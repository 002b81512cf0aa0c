"""A training run: its preparation, the step and the loop."""
