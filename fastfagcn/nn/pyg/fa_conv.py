"""PyG's FAConv on the fused kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import FAConv as PyGFAConv
from torch_geometric.typing import SparseTensor

from fastfagcn import checks
from fastfagcn._compat import SUBMODULES, take_attention
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.pyg.conventions import Conventions
from fastfagcn.nn.pyg.drop_in import DropIn, UnfusedGraph
from fastfagcn.nn.pyg.edges import Edges
from fastfagcn.nn.pyg.features import broadcasts, check_features, check_fits, over_batch
from fastfagcn.nn.pyg.fusing import first_changed_module, obstacle_to_fusing
from fastfagcn.nn.pyg.kept_graph import keep, kept_or_offered
from fastfagcn.nn.pyg.reading import is_matrix, read_edges
from fastfagcn.ops.fa_aggregate import fa_aggregate
from fastfagcn.ops.fa_coefficients import fa_coefficients

_SCORERS = ("att_l", "att_r")  # of the source and of the target


class FAConv(DropIn, PyGFAConv):
    """`torch_geometric.nn.FAConv` with the same arguments, parameters and results, on fused kernels.

        out_i = eps · x_0[i] + Σ_{j→i} dropout(tanh(att_l · x_j + att_r · x_i)) · x_j / √(d_i d_j)

    Args:
        channels: the width F of the features, or -1 to take it from the first call.
        eps: a number, or a tensor or `Parameter` with one element.
        dropout: the probability of dropping an edge in training.
        cached: keep the first graph and ignore later ones. Without it a graph is still prepared only
            once, and recognised by its contents.
        add_self_loops: replace any given loops by one for each node.
        normalize: if false, `edge_weight` takes the place of 1/√(d_i d_j), and no loops are added.
        backend: as in `fa_aggregate`.
        **kwargs: `aggr`, `aggr_kwargs`, `flow` and `node_dim` of `MessagePassing`.

    >>> conv, x = FAConv(8), torch.randn(3, 8)
    >>> out, (edges, alpha) = conv(x, x, torch.tensor([[0, 1], [1, 2]]), return_attention_weights=True)
    >>> tuple(out.shape), edges.tolist(), tuple(alpha.shape)
    ((3, 8), [[0, 1, 0, 1, 2], [1, 2, 0, 1, 2]], (5,))
    """

    pyg_class = PyGFAConv
    takes_several_aggregations = False
    fused_modules = ("aggr_module", *_SCORERS)

    def __init__(
        self,
        channels: int,
        eps: float = 0.1,
        dropout: float = 0.0,
        cached: bool = False,
        add_self_loops: bool = True,
        normalize: bool = True,
        *,
        backend: str | None = None,
        **kwargs: Any,
    ) -> None:
        checks.check_probability("dropout", dropout)
        super().__init__(channels, eps, dropout, cached, add_self_loops, normalize, backend=backend, **kwargs)

    def forward(
        self,
        x: Tensor,
        x_0: Tensor | None,
        edge_index: Tensor | SparseTensor | Graph,
        edge_weight: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """Apply the layer.

        Args:
            x: (n, F), or with batch dimensions around `node_dim`, by default (..., n, F).
            x_0: anything that broadcasts to the output's shape. Not read if `eps` is the number 0.
            edge_index: (2, E) integers, an `EdgeIndex`, a `Graph`, or a transposed sparse matrix.
            edge_weight: (E,) or a single value, with `normalize=False` only.
            return_attention_weights: if `True` or `False`, return `(out, (edges, alpha))`, with the signed
                tanh of every edge, loops included, before dropout and weighting.
        """
        is_index = type(edge_index) is Tensor and edge_index.layout is torch.strided  # spares a call
        convolve = self._convolve if is_index or not is_matrix(edge_index) else self._convolve_uncompiled
        return convolve(x, x_0, edge_index, edge_weight, isinstance(return_attention_weights, bool))

    def _convolve(
        self, x: Tensor, x_0: Tensor | None, edge_index: Any, edge_weight: Tensor | None, with_alpha: bool
    ) -> Any:
        check_features(x, self.node_dim)
        is_fused = obstacle_to_fusing(self, x) is None
        # A changed scorer may keep its weight elsewhere until it is called, so only a plain one is checked.
        if is_fused or first_changed_module(self, _SCORERS) is None:
            gate = self._checked_gate(x)
        normalize = bool(self.normalize)
        if not normalize or edge_weight is not None or isinstance(edge_index, SparseTensor):
            _check_source_of_weights(edge_index, edge_weight, normalize)
        self_loops, reverse = normalize and bool(self.add_self_loops), self.flow == "target_to_source"
        conventions = Conventions(x.shape[self.node_dim], self_loops, normalize, reverse)
        offered = read_edges(edge_index, edge_weight, conventions)
        edges = kept_or_offered(self, offered, x)
        x_0, dtype = self._checked_residual(x_0, x, offered)

        graph: Any = edges.prepare(x) if is_fused else self._unfused_graph(edges, dtype)
        out: Any
        if is_fused:
            out, alpha = self._fused(gate, graph, dtype, with_alpha, x, x_0)
        else:
            convolve = partial(self._unfused, graph, dtype, with_alpha)
            out, alpha = convolve(x, x_0) if x.dim() == 2 else over_batch(convolve, self.node_dim, x, x_0)
        if alpha is not None:
            out = out, edges.with_attention(graph.edge_index, alpha.squeeze(-1).to(_attention_dtype(x)))
        if self.cached:  # last, so that a call that fails keeps nothing
            keep(self, offered, x)
        return out

    def _fused(
        self, gate: Tensor, graph: Graph, dtype: torch.dtype, with_alpha: bool, x: Tensor, x_0: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and if it is wanted the attention, with the edges in the place of x's nodes."""
        dropout = self.dropout if self.training else 0.0
        if not 0 <= dropout <= 1:
            checks.check_probability("dropout", dropout)
        if x.dtype is not dtype or gate.dtype is not dtype or dtype.itemsize < 4:  # even idle casts take time
            x, gate = x.to(dtype), gate.to(checks.accumulator_dtype(dtype))
        moves_nodes = self.node_dim not in (-2, x.dim() - 2)
        if moves_nodes:  # The ops take them next to last.
            x, x_0 = x.movedim(self.node_dim, -2), None if x_0 is None else x_0.movedim(self.node_dim, -2)
        out = fa_aggregate(x, graph, gate, None, x_0, self.eps, dropout, backend=self.backend)
        out = out.movedim(-2, self.node_dim) if moves_nodes else out
        if not with_alpha:
            return out, None
        return out, fa_coefficients(x, graph, gate, backend=self.backend).unsqueeze(-1).movedim(
            -2, self.node_dim
        )

    def _unfused(
        self, graph: UnfusedGraph, dtype: torch.dtype, with_alpha: bool, x: Tensor, x_0: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The same for one (n, F) matrix, by PyG's own message passing."""
        x = x[(None,) * self.node_dim]  # puts the nodes where `propagate` looks for them
        num_targets = graph.edges.num_targets
        targets = x if num_targets is None else x[..., :num_targets, :]
        x, as_source, as_target = map(graph.widen, (x, self.att_l(x), self.att_r(targets)))
        try:
            out = self.propagate(
                graph.in_given_form(),
                graph.size(),
                x=x,
                alpha=(as_source, as_target),
                edge_weight=graph.weights,
            )
        finally:
            alpha = take_attention(self)
        out = out.reshape(out.shape[-2:])
        out = (out if x_0 is None else out + self.eps * x_0).to(dtype)
        if not with_alpha:
            return out, None
        if alpha is None:
            raise RuntimeError("return_attention_weights needs message() to set self._alpha")
        return out, alpha.reshape(-1, 1)

    def _checked_gate(self, x: Tensor) -> Tensor:
        """The scorers' weights as the ops take them, checked against `x`. Lazy ones are made now."""
        weights = []
        for name in _SCORERS:
            scorer = getattr(self, SUBMODULES)[name]
            weight = scorer.weight
            if type(weight) is torch.nn.UninitializedParameter:
                scorer.initialize_parameters(scorer, (x,))
            if weight.shape != (1, x.shape[-1]) or x.dtype is not weight.dtype or x.device != weight.device:
                check_fits("x", x, weight)
                if weight.shape[:-1] != (1,):
                    raise ValueError(
                        f"{name} must give one score, got a scorer of shape {tuple(weight.shape)}"
                    )
            weights.append(weight)
        return torch.cat(weights[::-1])  # the ops take the target's first

    def _checked_residual(
        self, x_0: Tensor | None, x: Tensor, edges: Edges
    ) -> tuple[Tensor | None, torch.dtype]:
        """`x_0` in the output's shape and dtype, or None if it is not read, and that dtype."""
        eps = self.eps
        dtype = x.dtype if edges.weight_dtype is None else torch.promote_types(x.dtype, edges.weight_dtype)
        if isinstance(eps, Tensor):
            checks.check_scalar("eps", eps, eps.device if eps.dim() == 0 and eps.is_cpu else x.device)
            dtype = _promoted(dtype, eps)
        elif eps == 0:
            return None, dtype
        elif not isinstance(eps, float):
            checks.check_number("eps", eps)
        if x_0 is None:
            raise TypeError("x_0 must be a tensor unless eps is the number 0, got None")
        shape = x.shape if edges.num_targets is None else x.narrow(self.node_dim, 0, edges.num_targets).shape
        is_dense = isinstance(x_0, Tensor) and x_0.layout is torch.strided
        if is_dense and x_0.shape == shape and x_0.dtype is dtype and x_0.device == x.device:
            return x_0, dtype
        checks.check_dense("x_0", x_0)
        checks.check_device("x_0", x_0, x.device)
        if x_0.is_complex():
            raise TypeError(f"x_0 must be real, got {x_0.dtype}")
        if not broadcasts(x_0.shape, shape):
            raise ValueError(
                f"x_0 must broadcast to the output's shape {tuple(shape)}, got {tuple(x_0.shape)}"
            )
        dtype = _promoted(dtype, x_0)
        return x_0.to(dtype).expand(shape), dtype


def _check_source_of_weights(edge_index: Any, edge_weight: Tensor | None, normalize: bool) -> None:
    """PyG's FAConv normalises no given weights but a `torch.sparse` matrix's, and needs some otherwise."""
    if normalize and edge_weight is not None:
        raise ValueError(
            "edge_weight needs normalize=False; to have weights normalised, pass "
            "fastfagcn.Graph(edge_index, num_nodes, edge_weight) as edge_index"
        )
    if isinstance(edge_index, SparseTensor):
        has_values = edge_index.has_value()
        if normalize and has_values:
            raise ValueError(
                "edge_index is a SparseTensor with values, which normalize=True does not use: "
                "call set_value(None) on it, or use normalize=False"
            )
    else:
        has_values = not isinstance(edge_index, Tensor) or edge_index.layout is not torch.strided
    if not (normalize or has_values) and edge_weight is None:
        raise ValueError("edge_weight is needed with normalize=False, unless edge_index holds values")


def _promoted(dtype: torch.dtype, other: Tensor) -> torch.dtype:
    """Torch's rule, by which neither integers nor scalars widen a floating-point tensor."""
    return torch.promote_types(dtype, other.dtype) if other.dim() else dtype


def _attention_dtype(x: Tensor) -> torch.dtype:
    device_type = x.device.type
    if x.dtype is not torch.float64 and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return x.dtype
