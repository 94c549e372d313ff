"""Sending local files to a store."""
