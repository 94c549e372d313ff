"""Copy one source into one sink: the state that decides, and the loop that does."""
