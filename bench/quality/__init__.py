"""Predictions of a default minibatch `fit` against its rivals', on tasks of many kinds."""
