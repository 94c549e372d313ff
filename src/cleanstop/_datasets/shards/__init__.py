"""``shard_writer``: records in, numbered files out."""
