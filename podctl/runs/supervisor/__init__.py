"""The one owner of a run's state: it starts, stops, recovers and archives, and records all of that."""
