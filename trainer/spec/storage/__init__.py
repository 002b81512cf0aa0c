"""Access to a run's folder, on a disk or in a bucket: its file names, its claim, leases and pins."""
