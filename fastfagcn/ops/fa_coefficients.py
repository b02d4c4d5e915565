"""FAGCN's signed gates, one for each edge."""

import torch
from torch import Tensor

from fastfagcn.graph.graph import Graph
from fastfagcn.ops.operands import checked_gate
from fastfagcn.ops.sparse_products import edge_dot
from fastfagcn.reference.sparse import node_scores


def fa_coefficients(
    x: Tensor, graph: Graph, gate: Tensor, bias: Tensor | None = None, *, backend: str | None = None
) -> Tensor:
    """tanh(gate[0] · x_i + gate[1] · x_j + bias) for each edge j→i of `graph.edge_index`.

    The arguments are those of `fa_aggregate`. The result is (E,), in x's dtype, differentiable, and without
    the edge's weight. A positive gate smooths and a negative one sharpens.

    >>> graph = Graph(torch.tensor([[0], [1]]), 2, self_loops=False)
    >>> fa_coefficients(torch.ones(2, 1), graph, torch.tensor([[-99.0], [0.0]])).tolist()
    [-1.0]
    """
    as_target, as_source = node_scores(x, *checked_gate(x, graph, gate, bias))
    ones = torch.ones_like(as_source)
    # a_i + b_j is (a_i, 1) · (1, b_j), and as a product its gradient needs no atomics.
    targets = torch.stack([as_target, ones], 1)[: graph.num_targets]
    return edge_dot(targets, torch.stack([ones, as_source], 1), graph, backend=backend).tanh().to(x.dtype)
