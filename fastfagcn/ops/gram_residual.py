"""Products with UUᵀ − Ā, and its norm, without an n×n matrix."""

import torch
from torch import Tensor

from fastfagcn.checks import accumulator_dtype, check_finite, check_matrix
from fastfagcn.graph.graph import Graph
from fastfagcn.ops.operands import check_graph, check_on_nodes, check_one_kind_of_node
from fastfagcn.ops.pairwise_matmul import autocast_matrix, check_link, pairwise_matmul
from fastfagcn.ops.sparse_products import edge_dot, spmm
from fastfagcn.ops.unlinked_product import sum_over_rows, unlinked_product


def gram_residual_matmul(
    u: Tensor,
    graph: Graph,
    v: Tensor,
    scale: float = 2.0,
    link: str | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """(scale · link(UUᵀ) − Ā) V, where Ā holds the graph's weights, with gradients for u, v and the weights.

    u is (n, D), and v and the result are (n, F). `link` is None, "relu" or "sigmoid". Memory is linear in
    nodes and edges. So is time with no link; with one, it is quadratic in n.

    >>> graph = Graph(torch.tensor([[0], [1]]), 2, self_loops=False, normalize=False)
    >>> gram_residual_matmul(torch.tensor([[1.0], [2.0]]), graph, torch.eye(2)).tolist()
    [[2.0, 4.0], [3.0, 8.0]]
    """
    u, v = autocast_matrix("u", u), autocast_matrix("v", v)
    check_embedding(u, graph)
    check_matrix("v", v, rows=graph.num_nodes, like=u)
    check_finite("scale", scale)
    check_link(link)
    smoothed = spmm(v, graph, backend=backend)
    if link is None:
        return unlinked_product(u, u, v, scale=scale) - smoothed
    return scale * pairwise_matmul(u, u, v, link, backend=backend) - smoothed


def gram_residual_loss(u: Tensor, graph: Graph, *, backend: str | None = None) -> Tensor:
    """‖UUᵀ − Ā‖², the sum of the squared entries, with gradients for u and the graph's weights.

    u is (n, D). The result is a scalar in float32, or in float64 for float64. Repeated edges add up to one
    entry of Ā. Time and memory are linear in nodes and edges.

    >>> graph = Graph(torch.tensor([[0], [1]]), 2, self_loops=False, normalize=False)
    >>> gram_residual_loss(torch.tensor([[1.0], [2.0]]), graph).item()
    22.0
    """
    check_embedding(u, graph)
    # The loss is ‖UᵀU‖² − 2 Σ Ā_ij u_i·u_j + ‖Ā‖². The terms cancel as the fit improves, hence float64.
    wide, weights = u.double(), graph.weights(torch.float64)
    overlap = (weights * edge_dot(wide, wide, graph, backend=backend)).sum()
    loss = sum_over_rows(wide, wide).square().sum() - 2 * overlap + _entries(weights, graph).square().sum()
    return loss.clamp_min(0).to(accumulator_dtype(u.dtype))


def _entries(weights: Tensor, graph: Graph) -> Tensor:
    """The entries of Ā in any order, padded with zeros, so that no shape depends on the data."""
    if not graph.has_duplicates:
        return weights
    sources, targets = graph.edge_index
    keys, order = (targets * graph.num_nodes + sources).sort(stable=True)
    entry = (keys.diff(prepend=keys[:1]) != 0).cumsum(0)
    # Unlike index_add, this adds in a fixed order on a GPU.
    return torch.zeros_like(weights).index_put((entry,), weights[order], accumulate=True)


def check_embedding(u: Tensor, graph: Graph) -> None:
    check_graph(graph)
    check_on_nodes("u", u, graph)
    check_one_kind_of_node(graph)
    if graph.num_targets != graph.num_nodes:
        raise ValueError(
            f"graph must be square, but has {graph.num_nodes} nodes and {graph.num_targets} targets"
        )
