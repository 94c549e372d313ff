"""Datasets for training, built on the transfers."""
