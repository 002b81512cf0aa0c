"""What `podctl plan` asks of the TPU compiler, which needs no TPU."""
