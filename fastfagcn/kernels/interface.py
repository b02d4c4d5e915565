"""What the C++, CUDA and Triton kernels are given. csrc/kernels.h states what they compute."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastfagcn.kernels.native import Place

DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}
PATTERN_ARRAYS = 8  # of a flat form, before its scales


class Direction(NamedTuple):
    """A graph or its transpose as CSR, with its schedule. The extension reads these fields by position."""

    offsets: Tensor
    neighbors: Tensor
    edge_ids: Tensor
    work: Tensor
    rows: int
    columns: int
    edges: int
    num_hubs: int
    num_chunks: int
    longest: int
    ordered: bool
    row_scale: Tensor | None
    column_scale: Tensor | None
    is_local: bool  # consecutive rows of the visiting order gather many of the same columns


def direction_of(arrays: list[Tensor], sizes: list[int], transpose: bool) -> Direction:
    """Unpack the flat form in which a graph passes through registered ops.

    `arrays` is offsets, neighbors, edge ids and work for the incoming and then the outgoing direction,
    followed by the targets' and sources' scales if there are any. `sizes` is the number of hubs, the number
    of chunks and the longest item for each direction, followed by 1 if the visiting order is local, else 0.
    """
    own, other = (1, 0) if transpose else (0, 1)
    offsets, neighbors, edge_ids, work = arrays[4 * own : 4 * own + 4]
    num_hubs, num_chunks, longest = sizes[3 * own : 3 * own + 3]
    scaled = len(arrays) > PATTERN_ARRAYS
    return Direction(
        offsets,
        neighbors,
        edge_ids,
        work,
        offsets.numel() - 1,
        arrays[4 * other].numel() - 1,
        neighbors.numel(),
        num_hubs,
        num_chunks,
        longest,
        work.numel() > 4 * (num_hubs + num_chunks),
        arrays[PATTERN_ARRAYS + own] if scaled else None,
        arrays[PATTERN_ARRAYS + other] if scaled else None,
        sizes[6] > 0,
    )


class Walk(NamedTuple):
    """Which edges to walk, and what each weighs. The extension reads these fields by position."""

    direction: Direction
    dtype_code: int
    width: int
    gathered: Tensor
    row_terms: Tensor | None
    column_terms: Tensor | None
    weights: Tensor | None
    seed: Tensor | None
    dropout: float
    tile_bytes: int
    streamed: bool


class Kernels(Protocol):
    """A backend. All tensors are contiguous, and the width is at least 1."""

    def forward(
        self,
        place: Place,
        walk: Walk,
        gate: Tensor | None,
        bias: Tensor | None,
        x0: Tensor | None,
        eps_tensor: Tensor | None,
        eps: float,
        out: Tensor,
        slopes: Tensor | None,
    ) -> None: ...

    def backward(
        self,
        place: Place,
        walk: Walk,
        gate: Tensor,
        x0: Tensor | None,
        eps_tensor: Tensor | None,
        eps: float,
        x: Tensor,
        slopes: Tensor,
        grad_x: Tensor,
        grad_x0: Tensor | None,
        grad_parameters: Tensor,
    ) -> None: ...

    def edge_dot(self, place: Place, walk: Walk, left: Tensor, out: Tensor) -> None: ...
