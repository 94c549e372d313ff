"""Iterate over a dataset that is larger than the disk."""
