"""How the user's own `ssh` would reach a host. Every kind of pod that has real hosts uses this."""
