"""PyG's GATConv on the fused kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import GATConv as PyGGATConv
from torch_geometric.typing import SparseTensor

from fastfagcn import checks
from fastfagcn._compat import assume
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.head_scores import head_scores, wide_product
from fastfagcn.nn.pyg.bipartite import Sides, read_sides
from fastfagcn.nn.pyg.conventions import Conventions
from fastfagcn.nn.pyg.drop_in import DropIn, UnfusedGraph
from fastfagcn.nn.pyg.edges import Edges
from fastfagcn.nn.pyg.features import add_term, check_input, project
from fastfagcn.nn.pyg.fusing import obstacle_to_fusing
from fastfagcn.nn.pyg.reading import is_matrix, read_edges
from fastfagcn.ops.gate_coefficients import gate_coefficients
from fastfagcn.ops.gated_aggregate import gated_aggregate
from fastfagcn.ops.sparse_products import spmm


class _Nodes(NamedTuple):
    """Values of shape (n, H, C) and scores of shape (n, H). Targets without features have neither."""

    source_values: Tensor
    target_values: Tensor | None
    source_score: Tensor
    target_score: Tensor | None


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
            edge_attr: (E, edge_dim), or (E,) if that is 1. By default a matrix's values, if they are vectors.
            size: the numbers of sources and targets, for targets without features.
            return_attention_weights: if true, return `(out, (edges, alpha))`, with the weight of every edge
                in each head, loops included, after dropout.
        """
        convolve = self._convolve_uncompiled if is_matrix(edge_index) else self._convolve
        return convolve(x, edge_index, edge_attr, size, bool(return_attention_weights))

    def _convolve(
        self, x: Any, edge_index: Any, edge_attr: Tensor | None, size: Any, with_alpha: bool
    ) -> Any:
        self_loops, reverse = bool(self.add_self_loops), self.flow == "target_to_source"
        sides = read_sides(x, edge_index, size, reverse, self_loops)
        conventions = Conventions(
            sides.sources.shape[0], self_loops, False, reverse, sides.num_targets, uses_weights=False
        )
        edges = read_edges(edge_index, None, conventions)
        if edges.device != sides.sources.device:
            raise edges.device_error(sides.sources)
        residual = None if self.res is None or sides.targets is None else project(self, "res", sides.targets)
        nodes = self._nodes(sides)
        values = nodes.source_values
        dtype = torch.promote_types(values.dtype, self.att_src.dtype)
        is_fused = obstacle_to_fusing(self, values) is None
        # Without `lin_edge`, only a hook or a subclass could read the attributes.
        edge_attr = None if is_fused and self.lin_edge is None else self._attributes(edges, edge_attr)

        graph: Any = edges.prepare(values) if is_fused else self._unfused_graph(edges, dtype)
        if is_fused:
            heads, alpha = self._fused(nodes, graph, edge_attr, with_alpha)
        else:
            heads, alpha = self._unfused(nodes, graph, edge_attr)
        out = self._combine(heads, residual, dtype, is_fused)
        return (out, edges.with_attention(graph.edge_index, alpha.to(dtype))) if with_alpha else out

    def _nodes(self, sides: Sides) -> _Nodes:
        def values_of(x: Tensor, linear: str) -> Tensor:
            values = project(self, linear if self.lin is None else "lin", x)
            return values.unflatten(1, (self.heads, self.out_channels))

        sources = values_of(sides.sources, "lin_src")
        if sides.targets is sides.sources and self.lin is not None:
            return _Nodes(sources, sources, *head_scores(sources, self.att_src, self.att_dst))
        (source_score,) = head_scores(sources, self.att_src)
        if sides.targets is None:
            return _Nodes(sources, None, source_score, None)
        targets = values_of(sides.targets, "lin_dst")
        return _Nodes(sources, targets, source_score, *head_scores(targets, self.att_dst))

    def _attributes(self, edges: Edges, edge_attr: Tensor | None) -> Tensor | None:
        edge_attr = edges.attributes(edge_attr, self.fill_value)
        if edge_attr is not None and self.lin_edge is not None:
            check_input(self, "lin_edge", "edge_attr", _as_rows(edge_attr))
        return edge_attr

    def _fused(
        self, nodes: _Nodes, graph: Graph, edge_attr: Tensor | None, with_alpha: bool
    ) -> tuple[Tensor, Any]:
        values, target_score = nodes.source_values, nodes.target_score
        if target_score is None:
            target_score = nodes.source_score.new_zeros(graph.num_targets, self.heads)
        edge_score = None if edge_attr is None else self._edge_score(_as_rows(edge_attr))
        scores = target_score, nodes.source_score
        gate: dict[str, Any] = {
            "gate": "softmax",
            "edge_score": edge_score,
            "negative_slope": self.negative_slope,
        }
        alpha = gate_coefficients(graph, *scores, **gate) if with_alpha else None
        dropout = self.dropout if self.training else 0.0
        if alpha is None or dropout == 0:
            return gated_aggregate(
                values, graph, *scores, **gate, dropout=dropout, backend=self.backend
            ), alpha
        # The returned attention must show the mask that was used, which the fused op keeps to itself.
        alpha = functional.dropout(alpha, dropout)
        pairs = zip(values.unbind(1), alpha.unbind(1), strict=True)
        heads = [spmm(head, graph.with_weights(weights), backend=self.backend) for head, weights in pairs]
        return torch.stack(heads, 1), alpha

    def _edge_score(self, edge_attr: Tensor) -> Tensor:
        """The attention vectors are applied to `lin_edge` first, so that no edge gets a row of H·C values."""
        linear = self.lin_edge
        if type(linear.weight) is torch.nn.UninitializedParameter:
            linear.initialize_parameters(linear, (edge_attr,))
        columns = linear.weight.t().unflatten(1, (self.heads, self.out_channels))
        (per_attribute,) = head_scores(columns, self.att_edge)
        return wide_product(edge_attr, per_attribute)

    def _unfused(self, nodes: _Nodes, graph: UnfusedGraph, edge_attr: Tensor | None) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
            assume(graph.edge_index.shape[1] > 0)  # PyG's `edge_update` branches on it
        argument, size = graph.in_given_form(), graph.size()
        scores = _cast(graph.weights.dtype, nodes.source_score, nodes.target_score)
        values = _cast(graph.weights.dtype, nodes.source_values, nodes.target_values)
        alpha = self.edge_updater(argument, size, alpha=scores, edge_attr=edge_attr)
        return self.propagate(argument, size, x=values, alpha=alpha), alpha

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


def _cast(dtype: torch.dtype, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(None if tensor is None else tensor.to(dtype) for tensor in tensors)


def _as_rows(edge_attr: Tensor) -> Tensor:
    return edge_attr.unsqueeze(1) if edge_attr.dim() == 1 else edge_attr.flatten(1)
