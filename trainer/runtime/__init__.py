"""What a trainer's process needs around it: devices, the other processes, the runner and buckets."""
