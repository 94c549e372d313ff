"""The shared cache: its stored format, its eviction, and the way of a file through it."""
