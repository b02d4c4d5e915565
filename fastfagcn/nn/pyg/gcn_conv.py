"""PyG's GCNConv on the fused kernels."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import GCNConv as PyGGCNConv
from torch_geometric.typing import SparseTensor

from fastfagcn.graph.graph import Graph
from fastfagcn.nn.pyg.edges import Edges
from fastfagcn.nn.pyg.features import add_term, moved, project
from fastfagcn.nn.pyg.matrices import is_matrix
from fastfagcn.nn.pyg.weighted_sum import WeightedSum
from fastfagcn.ops.sparse_products import spmm


class GCNConv(WeightedSum, PyGGCNConv):
    """`torch_geometric.nn.GCNConv` with the same arguments, parameters and results, on fused kernels.

        out_i = bias + Σ_{j→i} w_ji · lin(x_j) / √(d_i d_j)

    Args:
        in_channels: the width of the features, or -1 to take it from the first call.
        out_channels: the width of the output.
        improved: added loops weigh 2. As in PyG, this has no effect on an `edge_index` without weights.
        cached: keep the first graph and its weights, and ignore later ones. Without it a graph is still
            prepared only once, and recognised by its contents.
        add_self_loops: give each node one loop. By default this follows `normalize`, which it needs.
        normalize: if false, the weights are used as they are given.
        bias: add a trained bias.
        backend: as in `fa_aggregate`.
        **kwargs: `aggr`, `aggr_kwargs`, `flow` and `node_dim` of `MessagePassing`.

    >>> tuple(GCNConv(8, 2)(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape)
    (3, 2)
    """

    pyg_class = PyGGCNConv

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool | None = None,
        normalize: bool = True,
        bias: bool = True,
        *,
        backend: str | None = None,
        **kwargs: Any,
    ) -> None:
        options = improved, cached, add_self_loops, normalize, bias
        super().__init__(in_channels, out_channels, *options, backend=backend, **kwargs)

    def forward(
        self, x: Tensor, edge_index: Tensor | SparseTensor | Graph, edge_weight: Tensor | None = None
    ) -> Tensor:
        """Apply the layer.

        Args:
            x: (n, F), which may be sparse or `SparseFeatures`, or with batch dimensions around `node_dim`.
            edge_index: (2, E) integers, an `EdgeIndex`, a `Graph`, or a transposed sparse matrix.
            edge_weight: (E,) or a single value. A sparse matrix has its own, and ignores this one.
        """
        if isinstance(x, (tuple, list)):
            raise ValueError("x must be one tensor: GCNConv does not support bipartite message passing")
        values = project(self, "lin", x)
        reading = self._reading(values, edge_index, loop_weight=2.0 if self.improved else 1.0)
        convolve = self._convolve_uncompiled if is_matrix(edge_index) else self._convolve
        return convolve(values, edge_index, edge_weight, reading, (x if self.normalize else values).dtype)

    def _fused(self, values: Tensor, edges: Edges, dtype: torch.dtype) -> Tensor:
        graph, node_dim = edges.prepare(values), self.node_dim
        # Under autocast the kernel reads 16 bits, which is faster, and still sums in float32.
        values = moved(values.to(dtype) if dtype is torch.float64 else values, node_dim, -2)
        out = moved(spmm(values, graph, backend=self.backend), -2, node_dim).to(dtype)
        return out if (bias := self.bias) is None else add_term(out, bias, overwrite=node_dim == -2)

    def _unfused(self, values: Tensor, edges: Edges, dtype: torch.dtype) -> Tensor:
        out = self._step(values, edges, *self._explicit(edges, dtype)).to(dtype)
        return out if self.bias is None else out + self.bias
