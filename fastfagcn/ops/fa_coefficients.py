"""FAGCN's signed gates, one for each edge."""

import torch
from torch import Tensor

from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.backends import choose_backend
from fastfagcn.ops.fa_aggregate import check_gate
from fastfagcn.ops.operands import check_graph, check_on_nodes, check_one_kind_of_node, widened_like_sums
from fastfagcn.ops.sparse_products import edge_dot
from fastfagcn.reference import sparse as reference


def fa_coefficients(
    x: Tensor, graph: Graph, gate: Tensor, bias: Tensor | None = None, *, backend: str | None = None
) -> Tensor:
    """tanh(gate[0] · x_i + gate[1] · x_j + bias) for each edge j→i of `graph.edge_index`.

    The arguments are those of `fa_aggregate`. The result is (..., E), in x's dtype, differentiable, and
    without the edge's weight. A positive gate smooths and a negative one sharpens.

    >>> graph = Graph(torch.tensor([[0], [1]]), 2, self_loops=False)
    >>> fa_coefficients(torch.ones(2, 1), graph, torch.tensor([[-99.0], [0.0]])).tolist()
    [-1.0]
    """
    check_graph(graph)
    check_one_kind_of_node(graph)
    check_on_nodes("x", x, graph, batched=True)
    gate = widened_like_sums("gate", gate, x)
    bias = None if bias is None else widened_like_sums("bias", bias, x)
    check_gate(x, gate, bias)
    backend = choose_backend(backend, x.device)
    if x.dim() > 2:  # `edge_dot` takes no batch.
        return reference.fa_coefficients(x, graph.edge_index, gate, bias).to(x.dtype)
    with torch.autocast(x.device.type, enabled=False):
        scores = x.to(gate.dtype) @ gate.t()
    as_target, as_source = scores.unbind(1)
    ones = torch.ones_like(as_source)
    # a_i + b_j is (a_i, 1) · (1, b_j), and as a product its gradient needs no atomics.
    targets = torch.stack([as_target if bias is None else as_target + bias.reshape(()), ones], 1)
    sums = edge_dot(targets[: graph.num_targets], torch.stack([ones, as_source], 1), graph, backend=backend)
    return sums.tanh_().to(x.dtype)
