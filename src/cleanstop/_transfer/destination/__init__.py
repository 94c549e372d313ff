"""The folder that a run fills, and what is already in it."""
