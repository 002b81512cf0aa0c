"""Compute log-likelihoods and generate text on any mesh, and turn the results into scores."""
