"""Blocking file objects on staged files."""
