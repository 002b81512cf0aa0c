"""`data prepare`: convert a source to shards of ArrayRecord."""
