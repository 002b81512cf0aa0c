"""What is stored about a run, and how to read it. Only `supervisor` writes it."""
