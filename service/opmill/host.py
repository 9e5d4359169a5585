"""How much of the machine this process can count on."""

import os
import resource
import sys
from contextlib import suppress
from pathlib import Path


def host_memory() -> int:
    """The machine's memory, or less under a container's limit or a `ulimit`."""
    caps = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    caps += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            caps.append(int(Path("/sys/fs/cgroup", limit).read_text()))
    return min(cap for cap in caps if cap > 0)


def host_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
