"""The exact sampler's transition, its warm-up, and Gibbs steps for hyperparameters."""
