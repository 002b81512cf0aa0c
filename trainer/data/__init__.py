"""Input: sources are resolved to files, cut into lanes, and packed into rows."""
