"""`doctor`, and the checks of TPUs that a launch shares with it."""
