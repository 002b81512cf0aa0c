"""Load weights from published models and other runs, and export them for transformers and peft."""
