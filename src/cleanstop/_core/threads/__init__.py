"""The one way into a thread, its pool, and how blocking code is stopped."""
