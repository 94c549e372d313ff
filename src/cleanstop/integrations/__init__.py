"""Adapters for other libraries. Each module needs its own extra."""
