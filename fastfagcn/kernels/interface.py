"""What the C++, CUDA and Triton kernels are given. csrc/kernels.h has the same records, and explains them."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastfagcn.kernels.layout import Adjacency
from fastfagcn.kernels.native import Executor

DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}
GATE_KINDS = (None, "tanh", "sigmoid", "relu", "softmax", "identity")  # in the order of csrc/kernels.h
# The type of sums that are kept for later. They can exceed float16's range where no result does.
KEPT_DTYPES = {dtype: torch.float32 if dtype is torch.float16 else dtype for dtype in DTYPE_CODES}


class Walk(NamedTuple):
    """Which edges to walk, what each weighs, and the matrix whose rows they gather.

    `weights` follow the edges' ids, so each must be looked up at a scattered place. Weights that serve many
    calls are better put in list order once, as `weights[adjacency.edge_ids]`, and passed with
    `weights_are_listed`. Each direction has its own order. All else about an edge goes by its id.
    """

    adjacency: Adjacency
    row_scale: Tensor | None
    column_scale: Tensor | None
    gathered: Tensor
    weights: Tensor | None
    weights_are_listed: bool
    seed: Tensor | None
    backward: bool
    row_terms: Tensor | None
    column_terms: Tensor | None
    softmax_terms: Tensor | None
    edge_scores: Tensor | None
    # The rest is the same in every call of one plan.
    dtype: int
    batch: int
    heads: int
    width: int
    gate_kind: int
    negative_slope: float
    dropout: float
    core_cache_bytes: int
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
