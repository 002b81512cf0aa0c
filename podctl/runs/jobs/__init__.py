"""What an attempt runs."""
