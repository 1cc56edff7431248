"""Calling a user's model, and the likelihood of its output."""
