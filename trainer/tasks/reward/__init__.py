"""A reward model."""
