"""File operations that wait out locks."""
