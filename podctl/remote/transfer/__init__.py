"""`push`, `pull`, and the sending of bundles."""
