"""PyG's FAConv on the fused kernels."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import FAConv as PyGFAConv
from torch_geometric.typing import SparseTensor

from fastfagcn import checks
from fastfagcn._compat import PARAMETERS, SUBMODULES, take_attention
from fastfagcn.graph.conventions import Conventions
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.features import check_fits
from fastfagcn.nn.pyg.drop_in import DropIn
from fastfagcn.nn.pyg.edges import Edges
from fastfagcn.nn.pyg.features import broadcasts, check_features, moved, over_batch
from fastfagcn.nn.pyg.fusing import first_changed_module
from fastfagcn.nn.pyg.matrices import is_matrix
from fastfagcn.ops.fa_aggregate import fa_aggregate
from fastfagcn.ops.fa_coefficients import fa_coefficients
from fastfagcn.ops.gated_aggregate import gated_aggregate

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
                tanh of every edge, loops included, before dropout and weighting. The output is computed
                from this `alpha`.
        """
        check_features(x, self.node_dim)
        normalize = bool(self.normalize)
        is_index = type(edge_index) is Tensor and edge_index.layout is torch.strided  # spares two calls
        if not (normalize and is_index and edge_weight is None):
            _check_source_of_weights(edge_index, edge_weight, normalize)
        conventions = Conventions(normalize and bool(self.add_self_loops), normalize, self.flow)
        convolve = self._convolve if is_index or not is_matrix(edge_index) else self._convolve_uncompiled
        reading = conventions, x.shape[self.node_dim], None
        with_alpha = isinstance(return_attention_weights, bool)
        return convolve(x, edge_index, edge_weight, reading, x.dtype, x_0, with_alpha)

    def _fused(self, x: Tensor, edges: Edges, dtype: torch.dtype, x_0: Any, with_alpha: bool) -> Any:
        gate, dropout = self._checked_gate(x), self.dropout if self.training else 0.0
        x_0, dtype = self._checked_residual(x_0, x, edges, dtype)
        graph, values, node_dim = edges.prepare(x), x, self.node_dim % x.dim()
        if x.dtype is not dtype or gate.dtype is not dtype:  # Even an idle cast takes time.
            values, gate = x.to(dtype), gate.to(checks.accumulator_dtype(dtype))
        if moves_nodes := node_dim != x.dim() - 2:  # The ops take them next to last.
            values = values.movedim(node_dim, -2)
        if not with_alpha:
            x_0 = x_0.movedim(node_dim, -2) if moves_nodes and x_0 is not None else x_0
            out = fa_aggregate(values, graph, gate, None, x_0, self.eps, dropout, backend=self.backend)
            return out.movedim(-2, node_dim) if moves_nodes else out
        # The output is made from the very tensor that is returned, so that gradients reach it as in PyG.
        alpha = fa_coefficients(values, graph, gate, backend=self.backend).to(_attention_dtype(x))
        alpha = moved(alpha, -1, node_dim)
        # Each matrix of a batch has its own attention, and so counts as a head.
        heads = values.movedim(-2, 0).unsqueeze(1).flatten(1, -2)
        scores = alpha.movedim(node_dim, 0).unsqueeze(1).flatten(1).to(checks.accumulator_dtype(dtype))
        options: Any = {"gate": "identity", "edge_score": scores, "dropout": dropout, "backend": self.backend}
        out = gated_aggregate(heads, graph, None, None, **options)
        out = out.reshape(out.shape[0], *values.shape[:-2], x.shape[-1]).movedim(0, node_dim)
        out = out if x_0 is None else (out + self.eps * x_0).to(dtype)
        return out, edges.with_attention(graph.edge_index, alpha)

    def _unfused(self, x: Tensor, edges: Edges, dtype: torch.dtype, x_0: Any, with_alpha: bool) -> Any:
        # A changed scorer may keep its weight elsewhere until it is called, so only a plain one is checked.
        if first_changed_module(self, _SCORERS) is None:
            self._checked_gate(x)
        x_0, dtype = self._checked_residual(x_0, x, edges, dtype)
        index, weights = self._explicit(edges, dtype)
        alphas: list[Any] = []

        def convolve(matrix: Tensor) -> Tensor:
            matrix = matrix[(None,) * self.node_dim]  # puts the nodes where `propagate` looks for them
            scores = self.att_l(matrix), self.att_r(matrix[..., : edges.num_targets, :])
            if not with_alpha:  # Attention that is returned has the dtype of the scores, as in PyG.
                scores = scores[0].to(weights.dtype), scores[1].to(weights.dtype)
            argument, matrix = edges.in_given_form(index, weights), matrix.to(weights.dtype)
            try:
                out = self.propagate(argument, edges.size, x=matrix, alpha=scores, edge_weight=weights)
            finally:
                alphas.append(take_attention(self))
            return out.reshape(out.shape[-2:])

        out = over_batch(convolve, self.node_dim, x)
        out = (out if x_0 is None else out + self.eps * x_0).to(dtype)
        if not with_alpha:
            return out
        if (alpha := alphas[0]) is None:
            raise RuntimeError("return_attention_weights needs message() to set self._alpha")
        if x.dim() > 2:  # PyG's `message` takes one matrix at a time, so a batch's attention is a copy.
            alpha = over_batch(lambda _: alphas.pop(0).reshape(-1, 1), self.node_dim, x).squeeze(-1)
        return out, edges.with_attention(index, alpha if x.dim() > 2 else alpha.flatten())

    def _checked_gate(self, x: Tensor) -> Tensor:
        """The scorers' weights as the ops take them, checked against `x`. Lazy ones are made now."""
        weights, modules, shape = [], getattr(self, SUBMODULES), (1, x.shape[-1])
        for name in _SCORERS:
            scorer = modules[name]
            # `scorer.weight` takes a microsecond, so it is only for a weight that is a plain attribute.
            if (weight := getattr(scorer, PARAMETERS).get("weight")) is None:
                weight = scorer.weight
            if type(weight) is torch.nn.UninitializedParameter:
                scorer.initialize_parameters(scorer, (x,))
            if weight.shape != shape or x.dtype is not weight.dtype or x.device != weight.device:
                check_fits("x", x, weight)
                if (found := tuple(weight.shape)) != shape:
                    raise ValueError(f"{name} must give one score, got a scorer of shape {found}")
            weights.append(weight)
        return torch.cat(weights[::-1])  # the ops take the target's first

    def _checked_residual(self, x_0: Any, x: Tensor, edges: Edges, dtype: Any) -> tuple[Any, torch.dtype]:
        """`x_0` in the output's shape and dtype, or None if it is not read, and that dtype."""
        eps = self.eps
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
            raise ValueError(f"x_0 must broadcast to the output's shape {tuple(shape)}, got {x_0.shape}")
        dtype = _promoted(dtype, x_0)
        return x_0.to(dtype).expand(shape), dtype


def _check_source_of_weights(edge_index: Any, edge_weight: Tensor | None, normalize: bool) -> None:
    """As in PyG, `normalize=False` needs weights, and True takes only those of a `torch.sparse` matrix."""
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
