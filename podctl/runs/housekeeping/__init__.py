"""`checkpoints`, `rm` and `gc`: what runs leave behind, and removing just that."""
