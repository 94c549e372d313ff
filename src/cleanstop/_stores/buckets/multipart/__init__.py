"""Storing an object in parts: the writer, and what each store calls its steps."""
