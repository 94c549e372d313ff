"""`sync.stream` and `sync.ingesting` in a DataLoader's forked workers."""

import subprocess
import sys

SCRIPT = """
import sys
from torch.utils import data
from cleanstop import lines, sync

def samples(number):
    with sync.ingesting(f"{sys.argv[1]}{number}", "copies") as run:
        yield from (result.path.name for result in run)
    with sync.stream(f"{sys.argv[1]}{number}") as chunks:
        yield from (line.decode().strip() for line in lines(chunks))

class Lines(data.IterableDataset):
    def __iter__(self):
        return samples(data.get_worker_info().id)

parent = samples(2)
next(parent), next(parent)  # its stream is open during the fork
loader = data.DataLoader(Lines(), batch_size=None, num_workers=2, multiprocessing_context="fork")
next(iter(loader))  # an epoch that is left early
print(*sorted([*loader, *parent]))
"""


def test_each_worker_reads_its_own_source(server, tmp_path):
    for number in range(3):
        server.put(str(number), b"a%d\nb%d\n" % (number, number))
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, server.url()], cwd=tmp_path, timeout=120)
    assert printed.split() == b"0 1 a0 a1 b0 b1 b2".split()
