"""PyG's GATConv on the fused kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import GATConv as PyGGATConv
from torch_geometric.typing import SparseTensor

from fastfagcn import checks
from fastfagcn._compat import assume
from fastfagcn.graph.conventions import Conventions
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.head_scores import head_scores, wide_product
from fastfagcn.nn.pyg.bipartite import read_sides
from fastfagcn.nn.pyg.drop_in import DropIn
from fastfagcn.nn.pyg.edges import Edges
from fastfagcn.nn.pyg.features import add_term, check_input, project
from fastfagcn.nn.pyg.matrices import is_matrix
from fastfagcn.ops.gate_coefficients import gate_coefficients
from fastfagcn.ops.gated_aggregate import gated_aggregate


class _Call(NamedTuple):
    """What the layer needs beside the sources' values. Targets without features have no values."""

    target_values: Tensor | None  # (m, H, C)
    residual: Tensor | None
    edge_attr: Tensor | None
    with_attention: bool


class GATConv(DropIn, PyGGATConv):
    """`torch_geometric.nn.GATConv` with the same arguments, parameters and results, on fused kernels.

    For each head, with v = lin(x) and e = lin_edge(edge_attr):

        out_i = Σ_{j→i} dropout(softmax_j(leaky_relu(att_dst · v_i + att_src · v_j + att_edge · e_ji))) · v_j

    Args:
        in_channels: the width of the features, a pair for sources and targets, or -1 for the first call's.
        out_channels, heads: the width C of a head, and their number H.
        concat: put the heads side by side, or if false average them.
        negative_slope: of the leaky relu.
        dropout: the probability of dropping an edge from a head in training.
        add_self_loops: replace any given loops by one for each node.
        edge_dim: the width of `edge_attr`, which is ignored without it.
        fill_value: the `edge_attr` of an added loop: a number, a tensor, or a reduction over its edges.
        bias, residual: add a trained bias, and a trained linear map of the target's features.
        backend: as in `fa_aggregate`.
        **kwargs: `aggr`, `aggr_kwargs` and `flow` of `MessagePassing`.

    >>> conv, edge_index = GATConv(8, 2, heads=4), torch.tensor([[0, 1], [1, 2]])
    >>> out, (edges, alpha) = conv(torch.randn(3, 8), edge_index, return_attention_weights=True)
    >>> tuple(out.shape), edges.tolist(), tuple(alpha.shape)
    ((3, 8), [[0, 1, 0, 1, 2], [1, 2, 0, 1, 2]], (5, 4))
    """

    pyg_class = PyGGATConv
    uses_weights = False

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str = "mean",
        bias: bool = True,
        residual: bool = False,
        *,
        backend: str | None = None,
        **kwargs: Any,
    ) -> None:
        checks.check_count("heads", heads, 1)
        checks.check_probability("dropout", dropout)
        options = heads, concat, negative_slope, dropout, add_self_loops, edge_dim, fill_value, bias, residual
        super().__init__(in_channels, out_channels, *options, backend=backend, **kwargs)

    @property
    def fused_modules(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("aggr_module",) if self.lin_edge is None else ("aggr_module", "lin_edge")

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor | None],
        edge_index: Tensor | SparseTensor | Graph,
        edge_attr: Tensor | None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """Apply the layer.

        Args:
            x: (n, F), or a pair for sources and targets. If the targets' is None, they add no score.
            edge_index: (2, E) integers, an `EdgeIndex`, a `Graph`, or a transposed sparse matrix.
            edge_attr: (E, edge_dim), or (E,) if that is 1. By default a `SparseTensor`'s values, or a
                `torch.sparse` matrix's if they are vectors.
            size: the numbers of sources and targets, for targets without features.
            return_attention_weights: if true, return `(out, (edges, alpha))`, with the weight of every edge
                in each head, loops included, after dropout. The output is computed from this `alpha`.
        """
        conventions = Conventions(bool(self.add_self_loops), False, self.flow)
        sources, targets, num_targets = read_sides(x, edge_index, size, conventions)
        residual = None if self.res is None or targets is None else project(self, "res", targets)
        values = self._heads(sources, "lin_src")
        is_shared = targets is sources and self.lin is not None
        target_values = values if is_shared else None if targets is None else self._heads(targets, "lin_dst")
        call = _Call(target_values, residual, edge_attr, bool(return_attention_weights))
        reading = conventions, sources.shape[0], num_targets
        convolve = self._convolve_uncompiled if is_matrix(edge_index) else self._convolve
        return convolve(values, edge_index, None, reading, self.att_src.dtype, call)

    def _heads(self, x: Tensor, linear: str) -> Tensor:
        # `unflatten` would fix the number of nodes in a traced ONNX model.
        values = project(self, linear if self.lin is None else "lin", x)
        return values.reshape(-1, self.heads, self.out_channels)

    def _scores(self, sources: Tensor, targets: Tensor | None) -> Sequence[Tensor | None]:
        """The targets' and the sources' scores, each of shape (nodes, H), from their values."""
        if targets is sources:
            return head_scores(sources, self.att_dst, self.att_src)
        of_targets = None if targets is None else head_scores(targets, self.att_dst)[0]
        return of_targets, *head_scores(sources, self.att_src)

    def _attributes(self, edges: Edges, edge_attr: Tensor | None) -> Tensor | None:
        edge_attr = edges.attributes(edge_attr, self.fill_value)
        if edge_attr is not None and self.lin_edge is not None:
            check_input(self, "lin_edge", "edge_attr", _as_rows(edge_attr))
        return edge_attr

    def _fused(self, values: Tensor, edges: Edges, dtype: torch.dtype, call: _Call) -> Any:
        # Without `lin_edge`, only a hook or a subclass could read the attributes.
        edge_attr = None if self.lin_edge is None else self._attributes(edges, call.edge_attr)
        edge_score = None if edge_attr is None else self._edge_score(_as_rows(edge_attr))
        graph, dropout = edges.prepare(values), self.dropout if self.training else 0.0
        scores, backend = self._scores(values, call.target_values), self.backend
        gate: Any = {"gate": "softmax", "edge_score": edge_score, "negative_slope": self.negative_slope}
        if not call.with_attention:
            heads = gated_aggregate(values, graph, *scores, **gate, dropout=dropout, backend=backend)
            return self._combine(heads, call.residual, dtype, is_fused=True)
        # The output is made from the very tensor that is returned, so that gradients reach it as in PyG.
        alpha = functional.dropout(gate_coefficients(graph, *scores, **gate).to(dtype), dropout)
        heads = gated_aggregate(values, graph, None, None, gate="identity", edge_score=alpha, backend=backend)
        return self._combine(heads, call.residual, dtype, True), edges.with_attention(graph.edge_index, alpha)

    def _edge_score(self, edge_attr: Tensor) -> Tensor:
        """The attention vectors are applied to `lin_edge` first, so that no edge gets a row of H·C values."""
        linear = self.lin_edge
        if type(linear.weight) is torch.nn.UninitializedParameter:
            linear.initialize_parameters(linear, (edge_attr,))
        columns = linear.weight.t().unflatten(1, (self.heads, self.out_channels))
        (per_attribute,) = head_scores(columns, self.att_edge)
        return wide_product(edge_attr, per_attribute)

    def _unfused(self, values: Tensor, edges: Edges, dtype: torch.dtype, call: _Call) -> Any:
        edge_attr = self._attributes(edges, call.edge_attr)
        index, weights = self._explicit(edges, dtype)
        if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
            assume(index.shape[1] > 0)  # PyG's `edge_update` branches on it
        argument = edges.in_given_form(index, weights)
        scores = _cast(weights, *self._scores(values, call.target_values))[::-1]
        alpha = self.edge_updater(argument, edges.size, alpha=scores, edge_attr=edge_attr)
        returned = alpha.to(dtype) if call.with_attention else alpha
        pair = _cast(weights, values, call.target_values)
        heads = self.propagate(argument, edges.size, x=pair, alpha=returned.to(alpha.dtype))
        out = self._combine(heads, call.residual, dtype, is_fused=False)
        return (out, edges.with_attention(index, returned)) if call.with_attention else out

    def _combine(self, heads: Tensor, residual: Tensor | None, dtype: torch.dtype, is_fused: bool) -> Tensor:
        """The layer's output, which the caller may edit although the softmax keeps `heads`."""
        out = (heads.flatten(1) if self.concat else heads.mean(1)).to(dtype)
        is_kept = is_fused and self.concat
        for term in (residual, self.bias):
            if term is not None:
                out, is_kept = add_term(out, term, overwrite=is_fused and not is_kept), False
        if not is_kept:
            return out
        # Inductor would remove a clone, and an edit of the output would then change the gradients.
        return out.neg().neg() if torch.compiler.is_compiling() else out.clone()


def _cast(like: Tensor, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(None if tensor is None else tensor.to(like.dtype) for tensor in tensors)


def _as_rows(edge_attr: Tensor) -> Tensor:
    return edge_attr.unsqueeze(1) if edge_attr.dim() == 1 else edge_attr.flatten(1)
