"""A trainer process's connections to its devices, the other processes, the runner and buckets."""
