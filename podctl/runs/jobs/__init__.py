"""The two kinds of job that an attempt can run: the trainer, and a user's own program."""
