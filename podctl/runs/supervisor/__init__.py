"""Starts, stops, recovers and archives runs, and writes their records."""
