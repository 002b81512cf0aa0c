"""A run's folder, on a disk or in a bucket: its names, and the claim on it."""
