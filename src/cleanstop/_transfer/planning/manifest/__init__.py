"""``read_manifest``: from a list, local or remote, to sources."""
