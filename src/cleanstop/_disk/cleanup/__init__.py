"""Temp names, their owners, and removing what is left behind."""
