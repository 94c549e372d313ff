"""Quotas and the free space that writes leave."""
