"""Cloud TPU pods. All but `kind` and `settings` import Google's client, which is slow."""
