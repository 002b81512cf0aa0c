"""Save, verify, restore and expire checkpoints."""
