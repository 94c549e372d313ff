"""Sources -> plan -> transfer (read, verify, decode, write) -> report."""
