"""Measurements behind docs/speed.md. Run each from the repository root: ``python -m benchmarks.NAME``."""
