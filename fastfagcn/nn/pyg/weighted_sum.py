"""What `GCNConv` and `APPNP` share: messages that are a neighbour's features times the edge's weight."""

from typing import Any

from torch import Tensor

from fastfagcn.graph.conventions import Conventions
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.pyg.bipartite import declared_targets
from fastfagcn.nn.pyg.drop_in import DropIn
from fastfagcn.nn.pyg.edges import Edges, IndexEdges, Reading
from fastfagcn.nn.pyg.features import check_features, over_batch
from fastfagcn.nn.pyg.matrices import MatrixEdges, is_matrix


class WeightedSum(DropIn):
    """A layer whose graph is normalised as in GCN, unless `normalize` is false."""

    def _reading(self, x: Tensor, edge_index: Any, loop_weight: float) -> Reading:
        check_features(x, self.node_dim)
        normalize = bool(self.normalize)
        conventions = Conventions(normalize and bool(self.add_self_loops), normalize, self.flow, loop_weight)
        may_be_rectangular = not normalize or isinstance(edge_index, Graph)
        targets = declared_targets(edge_index, conventions) if may_be_rectangular else None
        return conventions, x.shape[self.node_dim], targets

    def _read(self, graph: Any, weights: Tensor | None, reading: Reading) -> Edges:
        """Beside a matrix, PyG ignores `edge_weight`."""
        return super()._read(graph, None if is_matrix(graph) else weights, reading)

    def _step(
        self, x: Tensor, edges: Edges, index: Tensor, weights: Tensor, is_dropped: bool = False
    ) -> Tensor:
        """One step of PyG's own message passing over the final edges, in the dtype of their weights."""
        argument, x = edges.in_given_form(index, weights), x.to(weights.dtype)
        is_plain = isinstance(edges, IndexEdges) and edges.weights is None and not edges.conventions.normalize
        given = None if is_plain and not is_dropped else weights
        is_product = isinstance(edges, MatrixEdges) and self.fuse and not self.explain
        if not is_product and self.node_dim in (-2, x.dim() - 2):
            return self.propagate(argument, edges.size, x=x, edge_weight=given)

        def sum_matrix(matrix: Tensor) -> Tensor:
            # PyG's sparse product takes a matrix, and its other steps look for the nodes in `node_dim`.
            matrix = matrix if is_product else matrix[(None,) * self.node_dim]
            out = self.propagate(argument, edges.size, x=matrix, edge_weight=given)
            return out.reshape(out.shape[-2:])

        return over_batch(sum_matrix, self.node_dim, x)
