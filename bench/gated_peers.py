"""Gated sums over several heads on a prepared graph, as each peer computes them."""

from collections.abc import Callable

import pytest
import torch
from torch import Tensor
from torch.nn.functional import leaky_relu
from torch_geometric.utils import scatter, softmax

from .compiling import as_named
from .layer_peers import dgl_graph
from .sparse_peers import PRODUCTS, SortedEdges, Spmm

NEGATIVE_SLOPE = 0.2
# From the values (n, H, C) and the targets' and sources' scores (n, H) to the output.
GatedSum = Callable[[Tensor, Tensor, Tensor], Tensor]


def peer_gated_sum(peer: str, edges: SortedEdges, gate: str) -> GatedSum:
    if peer in PRODUCTS:
        return _product_for_each_head(peer, edges, gate)
    if peer == "DGL":
        return _dgl_sum(edges, gate)
    call = as_named(_messages, peer, edges.weights.device.type)
    return lambda *inputs: call(*inputs, edges.edge_index, edges.weights, gate)


def _gates(of_targets: Tensor, of_sources: Tensor, edge_index: Tensor, gate: str) -> Tensor:
    scores = of_targets.index_select(0, edge_index[1]) + of_sources.index_select(0, edge_index[0])
    if gate == "softmax":
        return softmax(leaky_relu(scores, NEGATIVE_SLOPE), edge_index[1], num_nodes=len(of_targets))
    return getattr(torch, gate)(scores)


def _messages(
    values: Tensor, of_targets: Tensor, of_sources: Tensor, edge_index: Tensor, weights: Tensor, gate: str
) -> Tensor:
    """What PyG's `GATConv` does after its linear maps."""
    gates = _gates(of_targets, of_sources, edge_index, gate) * weights[:, None]
    return scatter(values.index_select(0, edge_index[0]) * gates[..., None], edge_index[1], 0, len(values))


def _product_for_each_head(peer: str, edges: SortedEdges, gate: str) -> GatedSum:
    products = PRODUCTS[peer](edges)

    def forward(values: Tensor, of_targets: Tensor, of_sources: Tensor) -> Tensor:
        # Torch gathers and scatters vectors sooner than matrices with short rows.
        by_head = (tensor.transpose(0, 1).contiguous() for tensor in (values, of_targets, of_sources))
        outs = [
            Spmm.apply(products, _gates(targets, sources, edges.edge_index, gate) * edges.weights, rows)
            for rows, targets, sources in zip(*by_head, strict=True)
        ]
        return torch.stack(outs, 1)

    return forward


def _dgl_sum(edges: SortedEdges, gate: str) -> GatedSum:
    ops, graph, weights = pytest.importorskip("dgl").ops, dgl_graph(edges), edges.weights[:, None, None]

    def forward(values: Tensor, of_targets: Tensor, of_sources: Tensor) -> Tensor:
        scores = ops.u_add_v(graph, of_sources[..., None], of_targets[..., None])
        if gate == "softmax":
            gates = ops.edge_softmax(graph, leaky_relu(scores, NEGATIVE_SLOPE))
        else:
            gates = getattr(torch, gate)(scores)
        return ops.u_mul_e_sum(graph, values, gates * weights)

    return forward
