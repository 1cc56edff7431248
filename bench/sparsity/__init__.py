"""Accuracy against sparsity on Fashion-MNIST: `softleap.fit`, dense Adam and gradual pruning."""
