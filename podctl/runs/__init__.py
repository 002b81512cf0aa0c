"""A run from the control node: checks, staging, start, records and health."""
