"""The fixed low-pass and high-pass filters that FAGCN mixes."""

import torch
from torch import Tensor

from fastfagcn.checks import accumulator_dtype, check_count, check_number, check_scalar
from fastfagcn.graph.graph import Graph
from fastfagcn.ops.operands import check_graph, check_on_nodes, check_one_kind_of_node, graph_operands
from fastfagcn.ops.sparse_products import Spmm, spmm_op


def frequency_filter(
    x: Tensor,
    graph: Graph,
    eps: float | Tensor,
    kind: str = "low",
    order: int = 1,
    *,
    backend: str | None = None,
) -> Tensor:
    """(eps·I + Ā)^order x for kind "low", and (eps·I − Ā)^order x for kind "high".

    Ā is the graph's matrix; the paper's has no self loops. x is (..., n, F), and so is the result. A
    rectangular graph gives (..., m, F), and takes order 1 only. Gradients reach x, a tensor eps and the
    graph's weights.

    >>> graph = Graph(torch.tensor([[0, 1], [1, 0]]), 2, self_loops=False)
    >>> frequency_filter(torch.tensor([[1.0], [3.0]]), graph, 1.0, "high").tolist()
    [[-2.0], [2.0]]
    """
    check_graph(graph)
    check_one_kind_of_node(graph)
    check_on_nodes("x", x, graph, batched=True)
    if kind not in ("low", "high"):
        raise ValueError(f"kind must be 'low' or 'high', got {kind!r}")
    check_count("order", order, 1)
    if order > 1 and graph.num_targets != graph.num_nodes:
        raise ValueError(f"order {order} needs a square graph, got {graph}")
    if isinstance(eps, Tensor):
        check_scalar("eps", eps, x.device)
    else:
        check_number("eps", eps)
    layout, weights, backend, _ = graph_operands("x", x, graph, 0.0, backend, is_plain=True)
    # eps·I − Ā is −(Ā − eps·I), so each step adds a multiple of x, and the sign is settled at the end.
    shift = eps if kind == "low" else -eps
    is_square = graph.num_targets == graph.num_nodes
    fused = float(shift) if is_square and not isinstance(shift, Tensor) else 0.0
    for _ in range(order):
        # Even a slice of everything would cost the backward pass two more passes over memory.
        own = x if is_square else x[..., : graph.num_targets, :]
        x = spmm_op(Spmm(x, weights, layout, backend, shift=fused))
        if isinstance(shift, Tensor):
            # A shift with dimensions promotes the product to its own dtype, where a scalar would not. Its
            # gradient, a sum over all of x, then cannot overflow float16.
            x = torch.addcmul(x, own, shift.reshape(1, 1).to(accumulator_dtype(x.dtype))).to(x.dtype)
        elif not is_square:
            x = x.add_(own, alpha=shift)
    return x.neg_() if kind == "high" and order % 2 else x
