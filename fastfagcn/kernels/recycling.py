"""Large CPU tensors whose memory is used again once they are gone.

malloc hands large blocks back to the system, and faulting their pages in anew can take longer than the kernel
that fills them. A block returns here only when torch has destroyed the storage on it.

There is no lock, since the garbage collector may return a block at any moment: each step on the deque is
atomic, and a block belongs to whoever removes it.
"""

import math
import mmap
import weakref
from collections import deque
from contextlib import suppress

import torch
from torch import Tensor

from fastfagcn.host_memory import spare_bytes

SMALLEST_BYTES = 4 << 20
_MOST_IDLE_BYTES = 1 << 30

_idle: deque[mmap.mmap] = deque()  # the most recently used last
_lent: dict[int, tuple[weakref.ref, mmap.mmap]] = {}
_idle_limit = 0


def recycled_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Like `torch.empty` on the CPU, but its storage cannot grow."""
    count = math.prod(shape)
    size = count * dtype.itemsize
    try:
        block = _take_idle(size) or _map_block(size)
    except (OSError, OverflowError):  # torch may have room once the idle blocks are gone, or says why not
        release_memory()
        return torch.empty(shape, dtype=dtype, device="cpu")
    loan = memoryview(block)
    watcher = weakref.ref(loan, _give_back)
    _lent[id(watcher)] = watcher, block
    # Not a view, since autograd forbids editing a function's result in place if it is one.
    return torch.frombuffer(loan, dtype=dtype, count=count).resize_(shape)


def release_memory() -> None:
    """Give back the CPU memory that is kept for later results: at most 1 GiB, or 1/16 of the memory."""
    _idle.clear()


def _remove(block: mmap.mmap) -> bool:
    try:
        _idle.remove(block)
    except ValueError:
        return False
    return True


def _take_idle(size: int) -> mmap.mmap | None:
    for block in reversed(_idle.copy()):
        if size <= len(block) <= size + size // 4 and _remove(block):
            return block
    return None


def _map_block(size: int) -> mmap.mmap:
    global _idle_limit
    _idle_limit = min(_MOST_IDLE_BYTES, spare_bytes())
    # Idle blocks make way, so that changing sizes do not pile up. A much larger one serves another purpose.
    freed = 0
    for block in _idle.copy():
        if freed < size and len(block) <= 4 * size and _remove(block):
            freed += len(block)
    step = 1 << size.bit_length() - 4  # slack costs no memory until a slightly larger batch uses it
    block = mmap.mmap(-1, -(-size // step) * step, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every Python or Linux is built with huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _give_back(watcher: weakref.ref) -> None:
    _, block = _lent.pop(id(watcher))
    if len(block) > _idle_limit:
        return
    _idle.append(block)
    while sum(map(len, blocks := _idle.copy())) > _idle_limit:
        _remove(blocks[0])
