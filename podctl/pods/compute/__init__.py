"""TPUs made through Compute Engine: one instance, or a managed instance group (MIG) of several."""
