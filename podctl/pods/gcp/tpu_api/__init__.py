"""Pods of the Cloud TPU API: nodes, and the queued resources that ask for them."""
