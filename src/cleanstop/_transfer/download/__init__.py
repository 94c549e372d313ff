"""One download: its state, the job that carries it out, and its sink."""
