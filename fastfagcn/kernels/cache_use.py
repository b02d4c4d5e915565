"""How a gather should use the last-level cache."""

from functools import cache

import torch

from fastfagcn.kernels.layout import Adjacency

_CPU_CACHE_BYTES = 48 << 20  # with smaller features, visiting rows out of turn costs more than it saves
# A call touches about five matrices. Past this size each, a CPU is quicker writing results around the cache.
_STREAMED_BYTES = 4 << 20
_WIDE_TILE, _NARROW_TILE = 512, 256  # bytes; narrower tiles lose more on indices than they gain


@cache
def cache_bytes(device: torch.device) -> int:
    return (
        torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else _CPU_CACHE_BYTES
    )


def cache_plan(adjacency: Adjacency, row_bytes: int, planes: int, device: torch.device) -> tuple[int, bool]:
    """`tile_bytes` and `streamed` of csrc/kernels.h, for rows of `row_bytes` in each of `planes`.

    The tile fixes the order of some sums, so it must not depend on the visiting order.
    """
    if device.type == "cpu":
        return _WIDE_TILE, adjacency.rows * row_bytes * planes > _STREAMED_BYTES
    size, rows = cache_bytes(device), adjacency.columns * planes
    # Narrow tiles pay where a tile of the whole matrix about fits the cache, and a wide one does not.
    narrow = row_bytes > _NARROW_TILE and row_bytes % 16 == 0 and size < 2 * _NARROW_TILE * rows < 3 * size
    tile = _NARROW_TILE if narrow else _WIDE_TILE
    return tile, not adjacency.is_local and rows * min(row_bytes, tile) > 4 * size
