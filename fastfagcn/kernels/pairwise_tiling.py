"""How the Triton kernel of link(QKᵀ + shift) V is cut into tiles on a given card.

The choice is fixed, not tuned at run time, so results repeat and no call waits for a search.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

_LEAST_SHARED_BYTES = 99 * 1024
_RESERVED_BYTES = 2048
_MAX_ROWS = 2**30  # Row numbers are 32-bit, and run a span past the end.


class Card(NamedTuple):
    is_hopper: bool
    shared_bytes: int
    processors: int


class Work(NamedTuple):
    """What one launch computes; see pairwise_triton.pairwise_kernel. Widths are the padded ones."""

    keys: int
    values: int
    parts: int
    scaled: bool
    product: bool
    slope: bool
    symmetric: bool


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    # Rows up to this width stay in shared memory. Wider ones are read this many channels at a time.
    depth: int = 128


# Fastest first, as measured on an H100. The first that fits in shared memory is taken.
_HOPPER_16_BIT = (Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 3), Tiling(128, 64, 8, 2))
_HOPPER_FLOAT32 = (
    Tiling(128, 64, 8, 3),
    Tiling(128, 64, 8, 2),
    Tiling(128, 32, 8, 3),
    Tiling(64, 32, 4, 2),
)
# Other cards: chosen to fit their registers and shared memory.
_PORTABLE = (Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2, 64), Tiling(64, 32, 4, 2, 32))


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter.
        return Card(is_hopper=False, shared_bytes=_LEAST_SHARED_BYTES, processors=1)
    properties: Any = torch.cuda.get_device_properties(device)
    # Cards after Hopper also pass the weights through shared memory, so they get the smallest card's tiles.
    shared = _LEAST_SHARED_BYTES if properties.major > 9 else properties.shared_memory_per_block_optin
    return Card(properties.major == 9, shared, properties.multi_processor_count)


def triton_can_run(q: Tensor, v: Tensor) -> bool:
    """The kernel needs the tensor cores of Ampere or later. Triton's interpreter cannot do bfloat16."""
    if q.dtype is torch.float64 or max(len(q), len(v)) > _MAX_ROWS:
        return False
    if not q.is_cuda:
        return q.dtype is not torch.bfloat16
    return torch.version.hip is None and torch.cuda.get_device_properties(q.device).major >= 8


def float32_parts() -> int:
    """How many float16 parts stand for a float32. One has the 11 bits of TF32, at twice its speed."""
    matmul = torch.backends.cuda.matmul
    # `fp32_precision` came with torch 2.9, and once it has been set, reading `allow_tf32` raises an error.
    is_tf32 = matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    return 1 if is_tf32 else 2


def padded_width(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length()) if width <= 128 else -(-width // 128) * 128


def shared_bytes(work: Work, tiling: Tiling) -> int:
    """An upper bound on the kernel's shared memory."""
    value_terms = work.slope + work.symmetric
    own = streamed = chunked = 0
    for width, terms, is_summed in [(work.keys, 1, work.slope), (work.values, value_terms, work.product)]:
        if width <= tiling.depth:
            own += terms * width
            streamed += max(terms, 1) * width
        else:
            streamed += is_summed * min(width, 128)
            chunked = max(chunked, min(terms, 1) * tiling.depth)
    # Only the innermost loop is pipelined.
    buffered = tiling.stages * chunked * (tiling.rows + tiling.columns)
    buffered += (1 if chunked else tiling.stages) * streamed * tiling.columns
    return 2 * work.parts * (own * tiling.rows + buffered) + _RESERVED_BYTES


def fuses(work: Work, card: Card) -> bool:
    """Whether the product and the slope should share a pass. Each needs registers for its own sum."""
    if max(work.keys, work.values) > 128:
        return False
    return not work.scaled or work.keys + work.values <= 128 or (card.is_hopper and work.symmetric)


def halves_values(keys: int, values: int, parts: int, card: Card) -> bool:
    """Whether the symmetric backward is faster for 64 channels of v at a time. All 128 would spill."""
    return card.is_hopper and parts == 2 and keys == values == 128


@cache
def choose_tiling(work: Work, card: Card) -> Tiling:
    candidates: tuple[Tiling, ...] = _PORTABLE
    if card.is_hopper and work.scaled:
        candidates = _HOPPER_FLOAT32
    elif card.is_hopper:
        # With two sums to keep, two small programs on a processor beat one large one.
        candidates = _HOPPER_16_BIT[work.product and work.slope :]
    return next(tiling for tiling in candidates if shared_bytes(work, tiling) <= card.shared_bytes)


def span_length(num_programs: int, num_columns: int, tiling: Tiling, card: Card) -> int:
    """Columns for each program. If the rows are too few to fill the card, the columns are shared out too."""
    spans = -(-4 * card.processors // num_programs)
    return max(4, -(-num_columns // (spans * tiling.columns))) * tiling.columns
