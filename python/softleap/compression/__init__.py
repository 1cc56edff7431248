"""Sparse inference: a module whose zeros cost neither time nor space."""
