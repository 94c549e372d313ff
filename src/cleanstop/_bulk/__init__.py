"""Work in bulk: many calls at once, and calls in a process of their own."""
