"""Cloud TPU pods. All but `gcloud` import Google's client, which is slow, so import them only when needed."""
