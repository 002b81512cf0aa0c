"""The trainer's end of the operations that `trainer.spec.operations` declares."""
