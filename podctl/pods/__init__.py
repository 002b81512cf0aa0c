"""From the name of a pod to its workers."""
