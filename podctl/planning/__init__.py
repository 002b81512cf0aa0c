"""The search behind `podctl plan`, which says whether a recipe fits a TPU, and what would."""
