"""What all use of Google Cloud shares: credentials, REST calls, buckets, and the base of its kinds of pod."""
