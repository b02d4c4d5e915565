"""PyG's APPNP on the fused kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import APPNP as PyGAPPNP
from torch_geometric.typing import SparseTensor

from fastfagcn import checks
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.layout import Layout
from fastfagcn.nn.pyg.edges import Edges
from fastfagcn.nn.pyg.features import moved
from fastfagcn.nn.pyg.matrices import is_matrix
from fastfagcn.nn.pyg.weighted_sum import WeightedSum
from fastfagcn.ops import operands
from fastfagcn.ops.sparse_products import Spmm, spmm_op


class APPNP(WeightedSum, PyGAPPNP):
    """`torch_geometric.nn.APPNP` with the same arguments and results, on fused kernels. From h = x, K times:

        h_i ← alpha · x_i + (1 − alpha) · Σ_{j→i} w_ji · h_j / √(d_i d_j)

    Args:
        K: the number of steps.
        alpha: the teleport probability: a number, or a tensor or `Parameter`.
        dropout: the probability of dropping an edge in training. Each step draws a new mask.
        cached, add_self_loops, normalize, backend, **kwargs: as in `GCNConv`.

    >>> APPNP(K=1, alpha=0.5)(torch.tensor([[4.0], [0.0]]), torch.tensor([[0, 1], [1, 0]]))
    tensor([[3.0000],
            [1.0000]])
    """

    pyg_class = PyGAPPNP

    def __init__(
        self,
        K: int,
        alpha: float,
        dropout: float = 0.0,
        cached: bool = False,
        add_self_loops: bool = True,
        normalize: bool = True,
        *,
        backend: str | None = None,
        **kwargs: Any,
    ) -> None:
        _check_options(K, alpha, dropout)
        super().__init__(K, alpha, dropout, cached, add_self_loops, normalize, backend=backend, **kwargs)

    def forward(
        self, x: Tensor, edge_index: Tensor | SparseTensor | Graph, edge_weight: Tensor | None = None
    ) -> Tensor:
        """Apply the layer. The arguments are those of `GCNConv`, but x is dense and the graph square."""
        _check_options(self.K, self.alpha, self.dropout)
        convolve = self._convolve_uncompiled if is_matrix(edge_index) else self._convolve
        return convolve(x, edge_index, edge_weight, self._reading(x, edge_index, loop_weight=1.0), x.dtype)

    def _fused(self, x: Tensor, edges: Edges, dtype: torch.dtype) -> Tensor:
        if not self._has_steps(edges):
            return x
        graph, x, alpha = edges.prepare(x), moved(x.to(dtype), self.node_dim, -2), self.alpha
        layout, weights, backend, _ = operands.graph_operands("x", x, graph, 0.0, self.backend)
        damping: Any = 1 - alpha
        # Where the graph can carry the factor, each step saves a pass over the features in both directions.
        if not isinstance(alpha, Tensor):
            if isinstance(layout, Layout) and layout.target_scale is not None:
                scales = layout.target_scale * damping, layout.source_scale
                layout, damping = Layout(layout.incoming, layout.outgoing, *scales), None
            elif weights is not None:
                weights, damping = weights * damping, None
        h, teleport, dropout = x, alpha * x, float(self.dropout * self.training)
        for _ in range(self.K):
            h = spmm_op(Spmm(h, weights, layout, backend, operands.dropout_seed(dropout, x.device), dropout))
            h = h.add_(teleport) if damping is None else (h * damping + teleport).to(x.dtype)
        return moved(h, -2, self.node_dim)

    def _unfused(self, x: Tensor, edges: Edges, dtype: torch.dtype) -> Tensor:
        if not self._has_steps(edges):
            return x
        index, weights = self._explicit(edges, dtype)
        h = x = x.to(weights.dtype)
        for _ in range(self.K):
            kept = functional.dropout(weights, self.dropout, self.training)
            h = self._step(h, edges, index, kept, self.training and self.dropout > 0)
            h = h * (1 - self.alpha) + self.alpha * x
        return h.to(dtype)

    def _has_steps(self, edges: Edges) -> bool:
        """Whether K is above 0. A step needs a graph on which its result can be the next step's input."""
        if edges.num_targets not in (None, edges.num_nodes):
            raise ValueError(f"edge_index has {edges.num_targets} targets, but in APPNP every node is one")
        return self.K > 0


def _check_options(steps: int, alpha: float | Tensor, dropout: float) -> None:
    checks.check_count("K", steps)
    if not isinstance(alpha, Tensor):
        checks.check_number("alpha", alpha)
    checks.check_probability("dropout", dropout)
