"""Likelihoods. Each reads its own targets, and owns its noise, predictions and metrics."""
