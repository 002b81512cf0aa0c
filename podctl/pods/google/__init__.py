"""What every use of Google Cloud shares: gcloud's settings, credentials, REST calls and buckets."""
