"""The worker's own machine: its disk, processes, clock and TPU."""
