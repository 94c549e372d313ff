"""Measurements behind docs/performance.md. Run each from the repository root: ``python -m benchmarks.NAME``."""
