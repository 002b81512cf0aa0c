"""`podctl plan`: whether a recipe fits a TPU, and what would."""
