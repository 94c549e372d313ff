"""What ``ingest`` on a Ray cluster is made of."""
