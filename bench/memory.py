"""Peak memory of a call, and turning a lack of memory into an exception."""

import ctypes
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from fastfagcn.host_memory import machine_memory

_CLEAR_REFS = Path("/proc/self/clear_refs")
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def peak_bytes(call: Callable[[], object], device: str) -> int | None:
    """The most memory held during `call` beyond that held before; None where the system does not tell."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    if not _GLIBC or not _CLEAR_REFS.exists():
        call()
        return None
    # Freed pages that are still held would be used again without showing in the resident size.
    _GLIBC.malloc_trim(0)
    _CLEAR_REFS.write_text("5")
    before = _resident_peak()
    call()
    return max(_resident_peak() - before, 0)


def cap_host_memory(gibibytes: float | None) -> None:
    """Make an allocation fail before the system would kill the process: by default at 80% of free memory."""
    if sys.platform != "linux":
        return
    import resource

    allowance = int(gibibytes * 2**30 if gibibytes else 0.8 * _available_bytes())
    wanted = psutil.Process().memory_info().data + allowance
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or wanted < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (wanted, hard))


def settle_host_allocator() -> None:
    """Have glibc keep freed blocks of up to 32 MiB, the most that it comes to keep by itself.

    Otherwise the pages that a call must fault in depend on what ran before it, and can double its time.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2**25)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**30)


def is_out_of_memory(error: BaseException) -> bool:
    """torch, the compiler, DGL and the vendors' libraries each have their own words for it."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(
        re.search(r"allocate memory|out of memory|bad_alloc|ALLOC_FAILED", str(error))
    )


def _available_bytes() -> int:
    return min(psutil.virtual_memory().available, machine_memory() - psutil.Process().memory_info().rss)


def _resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
