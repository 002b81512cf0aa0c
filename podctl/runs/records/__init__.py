"""What is stored about a run, and how to read it. `supervisor` writes it, and `housekeeping` removes it."""
