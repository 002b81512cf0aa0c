"""SSH connections: logging in, host keys, jump hosts and tunnels."""
