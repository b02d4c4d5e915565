"""What the C++, CUDA and Triton kernels are given. csrc/kernels.h has the same records, and explains them."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastfagcn.checks import accumulator_dtype
from fastfagcn.kernels.cache_use import cache_plan
from fastfagcn.kernels.layout import Adjacency, Layout
from fastfagcn.kernels.native import Executor, new_tensor
from fastfagcn.kernels.streams import keep_for_current_stream

DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}
# The type of sums that are kept for later. They can exceed float16's range where no result does.
KEPT_DTYPES = {dtype: torch.float32 if dtype is torch.float16 else dtype for dtype in DTYPE_CODES}


class Walk(NamedTuple):
    """Which edges to walk, what each weighs, and the matrix whose rows they gather."""

    adjacency: Adjacency
    row_scale: Tensor | None
    column_scale: Tensor | None
    dtype: int
    width: int
    gathered: Tensor
    row_terms: Tensor | None
    column_terms: Tensor | None
    weights: Tensor | None
    seed: Tensor | None
    dropout: float
    tile_bytes: int
    streamed: bool


class Aggregate(NamedTuple):
    """A gather, forward or backward."""

    walk: Walk
    out: Tensor
    slopes: Tensor | None = None
    gate: Tensor | None = None
    bias: Tensor | None = None
    x0: Tensor | None = None
    eps_tensor: Tensor | None = None
    eps: float = 0.0
    backward: bool = False
    x: Tensor | None = None
    grad_x0: Tensor | None = None
    grad_parameters: Tensor | None = None


class EdgeDot(NamedTuple):
    """A dot product for each edge."""

    walk: Walk
    left: Tensor
    out: Tensor


class Kernels(Protocol):
    """A backend. All tensors are contiguous, and the width is at least 1."""

    def aggregate(self, executor: Executor, call: Aggregate) -> None: ...

    def edge_dot(self, executor: Executor, call: EdgeDot) -> None: ...


def new_terms(x: Tensor, nodes: int) -> Tensor:
    """Room for a score and a scale for each node, which a forward pass on `x` fills."""
    return new_tensor((nodes, 2), accumulator_dtype(x.dtype), x.device)


def walk_incoming(
    graph: Layout,
    gathered: Tensor,
    *,
    row_terms: Tensor | None = None,
    column_terms: Tensor | None = None,
    weights: Tensor | None = None,
    seed: Tensor | None = None,
    dropout: float = 0.0,
) -> Walk:
    """A walk over the edges into each target. `gathered` has a row for each source."""
    adjacency, width, device = graph.incoming, gathered.shape[-1], gathered.device
    if weights is not None:
        if weights.numel() != adjacency.edges:  # trained ones can be resized at any time
            raise ValueError(
                f"edge_weight has {weights.numel()} values, but the graph has {adjacency.edges} edges"
            )
        weights = weights.contiguous()
    if gathered.is_cuda:
        keep_for_current_stream(graph, weights)
    tile_bytes, streamed = cache_plan(adjacency, width * gathered.itemsize, device)
    return Walk(
        adjacency=adjacency,
        row_scale=graph.target_scale,
        column_scale=graph.source_scale,
        dtype=DTYPE_CODES[gathered.dtype],
        width=width,
        gathered=gathered.contiguous(),
        row_terms=None if row_terms is None else row_terms.contiguous(),
        column_terms=None if column_terms is None else column_terms.contiguous(),
        weights=weights,
        seed=seed,
        dropout=dropout,
        tile_bytes=tile_bytes,
        streamed=streamed,
    )
