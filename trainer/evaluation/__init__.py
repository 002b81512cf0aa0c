"""Log-likelihoods and generation on any mesh, and the scores that are made of them."""
