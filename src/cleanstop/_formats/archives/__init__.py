"""Streaming tar and zip extraction."""
