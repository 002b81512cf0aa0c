"""`export`, `generate`, `eval`, `data` and `bench`: the control node's end of `trainer.operations`."""
