"""What `GCNConv` and `APPNP` share: messages that are a neighbour's features times the edge's weight."""

from typing import Any

import torch
from torch import Tensor

from fastfagcn.graph.graph import Graph
from fastfagcn.nn.pyg.conventions import Conventions
from fastfagcn.nn.pyg.drop_in import DropIn, UnfusedGraph
from fastfagcn.nn.pyg.edges import Edges, IndexEdges
from fastfagcn.nn.pyg.features import over_batch
from fastfagcn.nn.pyg.matrices import MatrixEdges
from fastfagcn.nn.pyg.reading import declared_targets, is_matrix, read_edges


class WeightedSum(DropIn):
    """A layer whose graph is normalised as in GCN, unless `normalize` is false."""

    def _read_edges(
        self, x: Tensor, edge_index: Any, edge_weight: Tensor | None, loop_weight: float
    ) -> Edges:
        normalize, reverse = bool(self.normalize), self.flow == "target_to_source"
        may_be_rectangular = not normalize or isinstance(edge_index, Graph)
        conventions = Conventions(
            num_nodes=x.shape[self.node_dim],
            self_loops=normalize and bool(self.add_self_loops),
            normalize=normalize,
            reverse=reverse,
            num_targets=declared_targets(edge_index, reverse) if may_be_rectangular else None,
            loop_weight=loop_weight,
        )
        # Beside a matrix, PyG ignores `edge_weight`.
        return read_edges(edge_index, None if is_matrix(edge_index) else edge_weight, conventions)

    def _sum_unfused(self, graph: UnfusedGraph, x: Tensor, is_dropped_out: bool = False) -> Tensor:
        """One step of PyG's own message passing, in the dtype of the messages."""
        edges, argument, x = graph.edges, graph.in_given_form(), graph.widen(x)
        is_plain = isinstance(edges, IndexEdges) and edges.weights is None and not edges.conventions.normalize
        weights = None if is_plain and not is_dropped_out else graph.weights
        is_product = isinstance(edges, MatrixEdges) and self.fuse and not self.explain
        if not is_product and self.node_dim in (-2, x.dim() - 2):
            return self.propagate(argument, graph.size(), x=x, edge_weight=weights)

        def sum_matrix(matrix: Tensor, _: None) -> list[Tensor]:
            # PyG's sparse product takes a matrix, and its other steps look for the nodes in `node_dim`.
            matrix = matrix.to(graph.weights.dtype) if is_product else matrix[(None,) * self.node_dim]
            out = self.propagate(argument, graph.size(), x=matrix, edge_weight=weights)
            return [out.reshape(out.shape[-2:])]

        (out,) = sum_matrix(x, None) if x.dim() == 2 else over_batch(sum_matrix, self.node_dim, x, None)
        return out


def result_dtype(x: Tensor, edges: Edges, given_dtype: torch.dtype) -> torch.dtype:
    """That of x times PyG's weights. Those that it makes itself have the dtype of the layer's input."""
    if edges.weight_dtype is not None:
        return torch.promote_types(x.dtype, edges.weight_dtype)
    return torch.promote_types(x.dtype, given_dtype) if edges.conventions.normalize else x.dtype
