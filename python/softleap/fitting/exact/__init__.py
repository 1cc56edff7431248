"""The exact sampler, as ``fit`` runs it."""
