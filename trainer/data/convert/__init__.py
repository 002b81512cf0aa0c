"""`data prepare`."""
