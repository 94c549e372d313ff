"""Retry policies and guards."""
