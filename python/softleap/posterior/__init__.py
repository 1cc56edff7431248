"""Draws, and all that is computed from them."""
