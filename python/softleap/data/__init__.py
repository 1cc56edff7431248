"""Every form of data, as batches."""
