"""How a gather should use the last-level cache."""

from functools import cache

import torch

_CPU_CACHE_BYTES = 48 << 20  # with smaller features, visiting rows out of turn costs more than it saves
_WIDE_TILE, _NARROW_TILE = 512, 256  # bytes; narrower tiles lose more on indices than they gain


@cache
def cache_bytes(device: torch.device) -> int:
    return (
        torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else _CPU_CACHE_BYTES
    )


def gpu_cache_plan(rows: int, row_bytes: int, is_local: bool, device: torch.device) -> tuple[int, bool]:
    """The bytes of each row that one pass gathers, and whether rows should leave the cache first.

    The tile fixes the order of some sums, so it must not depend on the visiting order.
    """
    size = cache_bytes(device)
    # Narrow tiles pay where a tile of the whole matrix about fits the cache, and a wide one does not.
    narrow = row_bytes > _NARROW_TILE and row_bytes % 16 == 0 and size < 2 * _NARROW_TILE * rows < 3 * size
    tile = _NARROW_TILE if narrow else _WIDE_TILE
    return tile, not is_local and rows * min(row_bytes, tile) > 4 * size
