"""Cancellation checks, the thread call that cannot be orphaned, errors and units."""
