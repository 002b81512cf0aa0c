"""A host list."""
