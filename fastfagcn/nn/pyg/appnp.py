"""PyG's APPNP on the fused kernels."""

from typing import Any

from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import APPNP as PyGAPPNP
from torch_geometric.typing import SparseTensor

from fastfagcn import checks
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.backends import choose_backend
from fastfagcn.kernels.layout import Layout
from fastfagcn.nn.pyg.drop_in import UnfusedGraph
from fastfagcn.nn.pyg.features import check_features
from fastfagcn.nn.pyg.fusing import obstacle_to_fusing
from fastfagcn.nn.pyg.kept_graph import keep, kept_or_offered
from fastfagcn.nn.pyg.reading import is_matrix
from fastfagcn.nn.pyg.weighted_sum import WeightedSum, result_dtype
from fastfagcn.ops import operands
from fastfagcn.ops.sparse_products import Spmm, spmm_op


class APPNP(WeightedSum, PyGAPPNP):
    """`torch_geometric.nn.APPNP` with the same arguments and results, on fused kernels. From h = x, K times:

        h_i ← alpha · x_i + (1 − alpha) · Σ_{j→i} w_ji · h_j / √(d_i d_j)

    Args:
        K: the number of steps.
        alpha: the teleport probability: a number, or a tensor or `Parameter`.
        dropout: the probability of dropping an edge in a step of training. As in PyG, it then stays dropped.
        cached, add_self_loops, normalize, backend, **kwargs: as in `GCNConv`.

    >>> import torch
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
        convolve = self._convolve_uncompiled if is_matrix(edge_index) else self._convolve
        return convolve(x, edge_index, edge_weight)

    def _convolve(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None) -> Tensor:
        check_features(x, self.node_dim)
        dropout = self.dropout if self.training else 0.0
        _check_options(self.K, self.alpha, dropout)
        offered = self._read_edges(x, edge_index, edge_weight, loop_weight=1.0)
        if offered.num_targets is not None and offered.num_targets != offered.conventions.num_nodes:
            raise ValueError(
                f"edge_index has {offered.num_targets} targets, but APPNP needs every node to be one"
            )
        edges, dtype = kept_or_offered(self, offered, x), result_dtype(x, offered, x.dtype)
        if self.K == 0:
            out = x
        elif obstacle_to_fusing(self, x) is not None:
            out = self._unfused(x, self._unfused_graph(edges, dtype), dropout).to(dtype)
        elif self.node_dim == -2:
            out = self._fused(x.to(dtype), edges.prepare(x), dropout)
        else:
            out = self._fused(x.to(dtype).movedim(self.node_dim, -2), edges.prepare(x), dropout)
            out = out.movedim(-2, self.node_dim)
        if self.cached:  # last, so that a call that fails keeps nothing
            keep(self, offered, x)
        return out

    def _fused(self, x: Tensor, graph: Graph, dropout: float) -> Tensor:
        operands.check_on_nodes("x", x, graph, batched=True)
        (layout, weights), alpha = graph.operands(x), self.alpha
        damping: Any = 1 - alpha
        # Where the graph can carry the factor, each step saves a pass over the features in both directions.
        if not isinstance(alpha, Tensor):
            if isinstance(layout, Layout) and layout.target_scale is not None:
                scales = layout.target_scale * damping, layout.source_scale
                layout, damping = Layout(layout.incoming, layout.outgoing, *scales), None
            elif weights is not None:
                weights, damping = weights * damping, None
        backend, seed = choose_backend(self.backend, x.device), operands.dropout_seed(dropout, x.device)
        h, teleport = x, alpha * x
        for step in range(1, self.K + 1):
            # With one seed and a rising probability, an edge that is dropped stays dropped.
            dropped = 1.0 - (1.0 - dropout) ** step
            h = spmm_op(Spmm(h, weights, layout, backend, seed, dropped))
            h = h.add_(teleport) if damping is None else (h * damping + teleport).to(x.dtype)
        return h

    def _unfused(self, x: Tensor, graph: UnfusedGraph, dropout: float) -> Tensor:
        h = x = graph.widen(x)
        for _ in range(self.K):
            if dropout > 0:
                graph = graph._replace(weights=functional.dropout(graph.weights, dropout))
            h = self._sum_unfused(graph, h, is_dropped_out=dropout > 0) * (1 - self.alpha) + self.alpha * x
        return h


def _check_options(steps: int, alpha: float | Tensor, dropout: float) -> None:
    checks.check_count("K", steps)
    if not isinstance(alpha, Tensor):
        checks.check_number("alpha", alpha)
    checks.check_probability("dropout", dropout)
