"""Trees of files and rotating logs. The control node runs this code too."""
