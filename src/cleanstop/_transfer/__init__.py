"""Downloads and uploads: the public functions, the run and its report."""
