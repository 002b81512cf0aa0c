"""Put the trainer, the user's files and an environment on workers, and run the trainer's operations there."""
