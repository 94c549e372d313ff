"""The sizes and times by which transfers work. They are read at each use, so that tests can shrink them."""

BATCH = 1 << 20
"""What a download gathers before it hands it to a thread."""

COMMIT_FILES = 128
"""The small files that a batch gathers for its commit. Two more batches may be under way."""

LEAST_SEGMENT = 1 << 20
"""The least part of a file that gets a connection of its own."""

STALL_WINDOW = 30.0
"""The seconds over which ``min_rate`` is measured."""
DECODER_MEMORY = 256 << 20  # what one decompressor may use, by default

HOLDER_TIMEOUT = 10.0
"""The seconds without a heartbeat after which a process that is fetching a file is no longer waited for."""
