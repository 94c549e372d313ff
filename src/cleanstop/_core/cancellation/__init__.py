"""Cancellation checks, deadlines, and the clocks that they read."""
