"""From flags and arguments to the keywords and sources of the library."""
