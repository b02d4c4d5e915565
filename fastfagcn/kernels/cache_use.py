"""The sizes of the caches, and how a gather should use them."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fastfagcn.kernels.layout import Adjacency

_WIDE_TILE, _NARROW_TILE = 512, 256  # bytes; narrower tiles lose more on indices than they gain


class CpuCaches(NamedTuple):
    """In bytes. The defaults, those of a usual server, stand where the system does not tell."""

    core: int = 1 << 20  # the second level
    shared: int = 32 << 20  # the last level


def read_cpu_caches(folder: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> CpuCaches:
    try:
        sizes = {
            int((index / "level").read_text()): int((index / "size").read_text().strip().rstrip("K")) << 10
            for index in folder.glob("index*")
        }
        return CpuCaches(sizes[2], sizes[max(sizes)])
    except (OSError, KeyError, ValueError):
        return CpuCaches()


CPU_CACHES = read_cpu_caches()
# Results of this size will have left the core's cache before they are read, so they are written around it.
_STREAMED_BYTES = 2 * CPU_CACHES.core


@cache
def cache_bytes(device: torch.device) -> int:
    """The size of the device's last-level cache."""
    is_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).L2_cache_size if is_gpu else CPU_CACHES.shared


def cache_plan(adjacency: Adjacency, row_bytes: int, planes: int, like: Tensor) -> tuple[int, bool]:
    """`tile_bytes` and `streamed` of csrc/kernels.h, for rows of `row_bytes` in each of `planes`.

    The tile fixes the order of some sums, so it must not depend on the visiting order.
    """
    if like.is_cpu:
        return _WIDE_TILE, adjacency.rows * row_bytes * planes > _STREAMED_BYTES
    size, rows = cache_bytes(like.device), adjacency.columns * planes
    # One pass gathers one tile of every row. Narrow tiles need more passes, which pays only if it makes the
    # memory of a pass fit the cache.
    narrow = row_bytes > _NARROW_TILE and row_bytes % 16 == 0 and size < 2 * _NARROW_TILE * rows < 3 * size
    tile = _NARROW_TILE if narrow else _WIDE_TILE
    return tile, not adjacency.is_local and rows * min(row_bytes, tile) > 4 * size
