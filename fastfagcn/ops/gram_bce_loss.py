"""A graph autoencoder's cross-entropy over all pairs of nodes, without an n×n matrix.

An edge costs pos_weight · softplus(−s), and any other pair softplus(s). The tiles leave out the linked pairs,
and `edge_dot` adds their terms. Summing over all pairs and then subtracting the edges would be simpler, but
the better the fit, the more of the sum would cancel.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastfagcn.checks import accumulator_dtype, check_device, check_finite, check_matrix, check_scalar
from fastfagcn.graph.graph import Graph
from fastfagcn.ops.dispatch import Gradients, define_op, differentiate, needs_gradient
from fastfagcn.ops.gram_residual import check_embedding
from fastfagcn.ops.pairwise_matmul import autocast_matrix, choose_tiles
from fastfagcn.ops.plans import kernels_can_take, restore_tensors, save_tensors
from fastfagcn.ops.sparse_products import edge_dot
from fastfagcn.ops.unlinked_product import without_autocast
from fastfagcn.reference import pairwise_losses as reference
from fastfagcn.reference.pairwise_losses import softplus


def gram_bce_loss(
    u: Tensor, graph: Graph, pos_weight: float | Tensor = 1.0, *, backend: str | None = None
) -> Tensor:
    """The mean over all n² pairs of the binary cross-entropy between the logit u_i·u_j and the label A_ij.

    A_ij is 1 if j→i is an edge, whatever its weight or repeats. That includes the loops which `Graph` adds by
    default. `pos_weight`, a number or a tensor of one element, multiplies the terms of the edges.

    u is (n, D). The result is a scalar in float32, or in float64 for float64. Memory is linear in nodes and
    edges, and time is quadratic in n. Precision follows autocast, as for `pairwise_matmul`.

    >>> graph = Graph(torch.tensor([[0, 1], [1, 0]]), 3)
    >>> round(gram_bce_loss(torch.tensor([[2.0], [2.0], [-2.0]]), graph).item(), 4)
    0.0181
    """
    u = autocast_matrix("u", u)
    check_embedding(u, graph)
    dtype = accumulator_dtype(u.dtype)
    if isinstance(pos_weight, Tensor):
        check_scalar("pos_weight", pos_weight, u.device)
        pos_weight = pos_weight.to(dtype).reshape(())
    else:
        check_finite("pos_weight", pos_weight)
    edge_index = graph.edge_index
    if backend == "reference":
        with without_autocast(u.device):
            return reference.gram_bce_loss(u, edge_index, pos_weight)

    if u.shape[1] == 0:  # Every score is 0. One channel of zeros says the same.
        u = functional.pad(u, (0, 1))
    wide = u.to(dtype)  # An edge's two gradients are then added before they are rounded to 16 bits.
    linked = _sum_linked_pairs(edge_dot(wide, wide, graph, backend=backend), edge_index, graph, pos_weight)
    unlinked = _op(_Call(u, edge_index, needs_gradient(u), backend == "triton"))
    return (linked + unlinked) / graph.num_nodes**2


def _sum_linked_pairs(scores: Tensor, edge_index: Tensor, graph: Graph, pos_weight: float | Tensor) -> Tensor:
    """The terms of the pairs with an edge in either direction. No shape depends on the data."""
    if graph.is_symmetric and not graph.has_duplicates:
        return pos_weight * softplus(-scores).sum()
    sources, targets = edge_index[0], edge_index[1]
    pairs = torch.minimum(sources, targets) * graph.num_nodes + torch.maximum(sources, targets)
    keys, order = (2 * pairs + (sources > targets)).sort(stable=True)
    # Sorting has put the edges between two nodes side by side, first one direction and then the other. Each
    # edge looks at its neighbour towards the other direction. If that is a repeat, the edge does not count.
    # If it is the reverse, the edge is two-way.
    padded = functional.pad(keys, (1, 1), value=-1)
    beside = torch.where(keys & 1 == 1, padded[:-2], padded[2:])
    is_one_way = (beside != keys ^ 1) & (sources != targets).index_select(0, order)
    scores = scores.index_select(0, order)
    # The sum over tiles skips a pair in both orders. So the reverse of a one-way edge, which is no edge, gets
    # its term here.
    terms = pos_weight * softplus(-scores) + softplus(scores).masked_fill(~is_one_way, 0)
    return terms.masked_fill(beside == keys, 0).sum()


class _Call(NamedTuple):
    """Σ softplus(u_i·u_j) over the pairs that are not skipped."""

    u: Tensor
    skipped: Tensor  # (2, S); a pair is skipped in both orders
    # The gradient is 2 sigmoid(UUᵀ) U times one number. Taking it along saves making the scores again.
    with_product: bool
    prefer_triton: bool


_Results = tuple[Tensor, Tensor | None]  # the sum, and sigmoid(UUᵀ) U


def _reference(call: _Call) -> Tensor:
    with without_autocast(call.u.device):
        return reference.softplus_sum(call.u, call.skipped)


def _zero_results(call: _Call) -> _Results:
    u, dtype = call.u, accumulator_dtype(call.u.dtype)
    return u.new_zeros((), dtype=dtype), u.new_zeros(u.shape, dtype=dtype) if call.with_product else None


def _sum(call: _Call, plan: Any) -> _Results:
    if len(call.u) == 0:
        return _zero_results(call)
    return choose_tiles(call.u, call.u, call.prefer_triton).softplus_sum(*call[:3])


class SoftplusSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, call: _Call, plan: Any) -> Tensor:
        return SoftplusSum.save(ctx, call, plan, _sum(call, plan))

    @staticmethod
    def save(ctx: Any, call: _Call, plan: Any, results: _Results) -> Tensor:
        ctx.prefer_triton = call.prefer_triton
        return save_tensors(ctx, None, results[0], (call.u, call.skipped, results[1]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        u, skipped, product = restore_tensors(ctx, grad)[0]
        call = _Call(u, skipped, True, ctx.prefer_triton)
        if torch.is_grad_enabled() or not kernels_can_take(grad):
            return differentiate(_reference, call, ctx.needs_input_grad, grad)
        if product is None:  # The program was exported from inputs that needed no gradient.
            product = _product_op(call)[1]
        return (2 * grad * product).to(u.dtype), None, None


def _check(call: _Call) -> None:
    check_matrix("u", call.u)
    check_device("graph", call.skipped, call.u.device)


_product_op = define_op("pairwise_softplus_sum_backward", _sum, _zero_results)
_op = define_op(
    "pairwise_softplus_sum", _sum, _zero_results, _check, function=SoftplusSum, reference=_reference
)
