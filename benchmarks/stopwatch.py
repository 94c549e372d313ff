"""Run a command, and print its seconds and peak bytes.

It is a small process of its own because a child's peak starts at its parent's size.
"""

import os
import sys
import time

if __name__ == "__main__":
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
    print(time.perf_counter() - start, usage.ru_maxrss * 1024)
    sys.exit(os.waitstatus_to_exitcode(status))
