"""Retries, temp files and dataset ingestion that stop when told and leave nothing behind."""
