"""The minibatch sampler, as ``fit`` runs it."""
