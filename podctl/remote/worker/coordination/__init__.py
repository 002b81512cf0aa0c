"""The protocol by which the runners of an attempt agree to start, restart and end."""
