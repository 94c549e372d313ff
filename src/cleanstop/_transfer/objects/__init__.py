"""Single objects in a bucket, outside a run: list, stat, delete, and write as a stream."""
