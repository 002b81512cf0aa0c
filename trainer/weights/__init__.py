"""Weights from and for other tools, and from other runs."""
