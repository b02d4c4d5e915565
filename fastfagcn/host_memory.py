"""How much of the host's memory this process may use."""

import os
import resource
from pathlib import Path

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# Sampled training has about five large arrays alive at once.
_SHARE_OF_MEMORY = 1 / 16


def machine_memory() -> int:
    """The memory of the machine, or of its container."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()) != "max":
        total = min(total, int(limit))
    return total


def host_memory() -> int:
    """This process's share of the machine's memory, or its RLIMIT_DATA if that is less."""
    share = machine_memory() // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    cap = resource.getrlimit(resource.RLIMIT_DATA)[0]
    return share if cap == resource.RLIM_INFINITY else min(share, cap)


def spare_bytes() -> int:
    """How much memory one large array, or one queue of batches, may take."""
    return int(_SHARE_OF_MEMORY * host_memory())


def format_bytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"
