"""What the C++, CUDA and Triton kernels are given. csrc/kernels.h has the same records, and explains them."""

from math import prod
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastfagcn.checks import accumulator_dtype
from fastfagcn.kernels.cache_use import CPU_CACHES, cache_plan
from fastfagcn.kernels.layout import MAX_SIZE, Adjacency, Layout
from fastfagcn.kernels.native import Executor, on_huge_pages, run_on
from fastfagcn.kernels.streams import keep_for_current_stream

DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}
GATE_KINDS = (None, "tanh", "sigmoid", "relu", "softmax", "identity")  # in the order of csrc/kernels.h
# The type of sums that are kept for later. They can exceed float16's range where no result does.
KEPT_DTYPES = {dtype: torch.float32 if dtype is torch.float16 else dtype for dtype in DTYPE_CODES}


class Walk(NamedTuple):
    """Which edges to walk, what each weighs, and the matrix whose rows they gather.

    `weights` follow the edges' ids, so each must be looked up at a scattered place. Weights that serve many
    calls are better put in list order once, as `weights[adjacency.edge_ids]`, and passed with
    `weights_are_listed`. Each direction has its own order. Constant scales can be multiplied into them, and a
    plain gather then needs no scales and no terms. Edge scores, dropout and results always go by edge id.
    """

    adjacency: Adjacency
    row_scale: Tensor | None
    column_scale: Tensor | None
    backward: bool
    dtype: int
    batch: int
    heads: int
    width: int
    gathered: Tensor
    gate_kind: int
    negative_slope: float
    row_terms: Tensor | None
    column_terms: Tensor | None
    softmax_terms: Tensor | None
    edge_scores: Tensor | None
    weights: Tensor | None
    seed: Tensor | None
    dropout: float
    tile_bytes: int
    core_cache_bytes: int
    streamed: bool
    weights_are_listed: bool = False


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
    x: Tensor | None = None
    grad_x0: Tensor | None = None
    grad_parameters: Tensor | None = None
    earlier_grad_x0: Tensor | None = None
    x0_is_x: bool = False
    row_scores: Tensor | None = None
    column_scores: Tensor | None = None
    grad_row_scores: Tensor | None = None
    grad_column_scores: Tensor | None = None
    grad_edge_scores: Tensor | None = None
    saved_out: Tensor | None = None
    saved_softmax_terms: Tensor | None = None
    unrounded_out: Tensor | None = None


class EdgeDot(NamedTuple):
    """A dot product for each edge."""

    walk: Walk
    left: Tensor
    out: Tensor
    of_slopes: bool = False  # With the identity gate and no terms, this gives each head's plain product.


class Kernels(Protocol):
    """A backend. All tensors are contiguous, and the batch, the heads and the width are at least 1."""

    def aggregate(self, executor: Executor, call: Aggregate) -> None: ...

    def edge_dot(self, executor: Executor, call: EdgeDot) -> None: ...


def new_terms(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Room for two numbers, such as a score and a scale, for each entry of `shape`, in a gather of `x`."""
    return on_huge_pages(x.new_empty(*shape, 2, dtype=accumulator_dtype(x.dtype)))


def plan_walk(
    graph: Layout,
    gathered: Tensor,
    weights: Tensor | None,
    seed: Tensor | None,
    dropout: float,
    *,
    backward: bool = False,
    heads: int | None = None,
    gate: str | None = None,
    negative_slope: float = 0.0,
    target_terms: Tensor | None = None,
    source_terms: Tensor | None = None,
    softmax_terms: Tensor | None = None,
    edge_scores: Tensor | None = None,
    weights_are_listed: bool = False,
) -> Walk:
    """A walk that gathers rows of the sources for each target, or `backward` the other way round.

    `gathered` is (..., nodes, width), or if `heads` is given (nodes, heads, width).
    """
    if backward:
        adjacency, row_scale, column_scale = graph.outgoing, graph.source_scale, graph.target_scale
        row_terms, column_terms = source_terms, target_terms
    else:
        adjacency, row_scale, column_scale = graph.incoming, graph.target_scale, graph.source_scale
        row_terms, column_terms = target_terms, source_terms
    *leading, _, width = gathered.shape
    batch, heads = (prod(leading), 1) if heads is None else (1, heads)
    dtype = gathered.dtype
    if weights is not None and weights.numel() != adjacency.edges:  # Trained ones can be resized at any time.
        raise ValueError(
            f"edge_weight has {weights.numel()} values, but the graph has {adjacency.edges} edges"
        )
    if edge_scores is not None and edge_scores.numel() > MAX_SIZE:
        raise ValueError(
            f"edge_score has {edge_scores.numel():,} values, but at most {MAX_SIZE:,} are supported"
        )
    if gathered.is_cuda:
        keep_for_current_stream(graph.transposed() if backward else graph, weights)
    tile_bytes, streamed = cache_plan(adjacency, width * dtype.itemsize, batch * heads, gathered)
    # In order and without names: matching so many keywords would take as long as the rest of this function.
    return Walk(
        adjacency,
        row_scale,
        column_scale,
        backward,
        DTYPE_CODES[dtype],
        batch,
        heads,
        width,
        gathered.contiguous(),
        GATE_KINDS.index(gate),
        negative_slope,
        None if row_terms is None else row_terms.contiguous(),
        None if column_terms is None else column_terms.contiguous(),
        softmax_terms,
        None if edge_scores is None else edge_scores.contiguous(),
        None if weights is None else weights.contiguous(),
        seed,
        dropout,
        tile_bytes,
        CPU_CACHES.core,
        streamed,
        weights_are_listed,
    )


def run_gather(kernels: Kernels, call: Aggregate) -> None:
    walk = call.walk
    if walk.batch and walk.heads and walk.width:
        run_on(call.out.device, kernels.aggregate, call)
        return
    for gradient in (
        call.grad_parameters,
        call.grad_row_scores,
        call.grad_column_scores,
        call.grad_edge_scores,
    ):
        if gradient is not None:
            gradient.zero_()


def dot_each_edge(kernels: Kernels, call: EdgeDot) -> None:
    walk = call.walk
    has_terms = walk.batch and walk.heads and walk.width
    if walk.seed is not None or not has_terms:  # The kernels may leave dropped edges unwritten.
        call.out.zero_()
    if has_terms:
        run_on(call.out.device, kernels.edge_dot, call)
