"""PyG's GCNConv on the fused kernels."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import GCNConv as PyGGCNConv
from torch_geometric.typing import SparseTensor

from fastfagcn.graph.graph import Graph
from fastfagcn.nn.pyg.features import add_term, check_features, project
from fastfagcn.nn.pyg.fusing import obstacle_to_fusing
from fastfagcn.nn.pyg.kept_graph import keep, kept_or_offered
from fastfagcn.nn.pyg.reading import is_matrix
from fastfagcn.nn.pyg.weighted_sum import WeightedSum, result_dtype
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
            x: (n, F), which may be sparse, or with batch dimensions around `node_dim`.
            edge_index: (2, E) integers, an `EdgeIndex`, a `Graph`, or a transposed sparse matrix.
            edge_weight: (E,) or a single value. A sparse matrix has its own, and ignores this one.
        """
        if isinstance(x, (tuple, list)):
            raise ValueError("x must be one tensor: GCNConv does not support bipartite message passing")
        convolve = self._convolve_uncompiled if is_matrix(edge_index) else self._convolve
        return convolve(x, edge_index, edge_weight)

    def _convolve(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None) -> Tensor:
        values = project(self, "lin", x)
        check_features(values, self.node_dim)
        offered = self._read_edges(values, edge_index, edge_weight, loop_weight=2.0 if self.improved else 1.0)
        edges, dtype = kept_or_offered(self, offered, values), result_dtype(values, offered, x.dtype)
        is_fused = obstacle_to_fusing(self, values) is None
        if is_fused:
            out = self._fused(values, edges.prepare(values), dtype)
        else:
            out = self._sum_unfused(self._unfused_graph(edges, dtype), values)
        out = out.to(dtype)
        if self.bias is not None:
            out = add_term(out, self.bias, overwrite=is_fused and self.node_dim == -2)
        if self.cached:  # last, so that a call that fails keeps nothing
            keep(self, offered, values)
        return out

    def _fused(self, values: Tensor, graph: Graph, dtype: torch.dtype) -> Tensor:
        # Under autocast the kernel reads 16 bits, which is faster, and still sums in float32.
        values = values.to(dtype) if dtype is torch.float64 else values
        if self.node_dim == -2:
            return spmm(values, graph, backend=self.backend)
        return spmm(values.movedim(self.node_dim, -2), graph, backend=self.backend).movedim(-2, self.node_dim)
