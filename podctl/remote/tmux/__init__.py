"""`attach`: a tmux pane for each worker."""
