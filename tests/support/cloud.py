"""Data for the tests of uploads."""

from .ingestion import noise

MIB = 1 << 20
SMALL = {"config.json": b"{}", "empty": b"", "rank 0/é+%41#&=.bin": noise(3000), "rank 0/{0..1}.pt": noise(70_000, 1)}


def large(seed=0):
    """Three parts."""
    return noise(17 * MIB, seed)


def folder_of(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
