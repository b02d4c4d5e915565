"""Sparse matrices as graph arguments. As in PyG they are transposed: a row is a target, a column a source."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import coalesce

from fastfagcn._compat import stored_coo_entries
from fastfagcn.checks import accumulator_dtype
from fastfagcn.graph.cache import find_edge_index, graph_cache
from fastfagcn.graph.graph import Graph
from fastfagcn.graph.weighting import append_loops, normalized_weights
from fastfagcn.nn.pyg.conventions import Conventions
from fastfagcn.nn.pyg.edge_attributes import FillValue, check_edge_attr, with_loop_attributes
from fastfagcn.nn.pyg.edges import Edges, check_node_numbers

_LAYOUT_NAMES = {torch.sparse_coo: "coo", torch.sparse_csr: "csr", torch.sparse_csc: "csc"}


class MatrixEdges(Edges):
    """A `torch.sparse` COO, CSR or CSC matrix, or torch-sparse's `SparseTensor`.

    `major` holds the rows, or the offsets of a compressed layout, and `minor` each entry's other index.
    """

    tensor_names = ("weights", "major", "minor")
    stored_attributes: Tensor | None = None  # the values, if each is a vector

    def __init__(self, matrix: Any, weights: Tensor | None, conventions: Conventions) -> None:
        shape = tuple(matrix.shape if isinstance(matrix, Tensor) else matrix.sizes())
        expected = conventions.num_receivers, conventions.num_nodes
        if (shape if conventions.uses_weights else shape[:2]) != expected:
            hint = "; for a rectangular one use fastfagcn.Graph(..., num_targets=...)"
            raise ValueError(
                f"edge_index is a sparse matrix of shape {shape}, but x has {conventions.num_nodes} nodes, "
                f"so it must be {expected}{hint if conventions.num_targets is None else ''}"
            )
        if isinstance(matrix, Tensor):
            self.major, self.minor, values = _stored_parts(matrix, uses_values=weights is None)
            self.layout = _LAYOUT_NAMES[matrix.layout]
        else:
            self.major, self.minor, values = matrix.coo()
            self.layout = "SparseTensor"
        self.argument, self.conventions, self.device = matrix, conventions, self.minor.device
        self.num_targets = conventions.num_targets
        if conventions.uses_weights:
            values = torch.ones_like(self.minor, dtype=torch.bool) if values is None else values
            self.take_weights(values if weights is None else weights, self.minor.shape[0])
        elif values is not None and values.dim() > 1:
            self.stored_attributes = values

    def prepare(self, x: Tensor) -> Graph:
        conventions = self.conventions
        if self.graph is None and self.is_trained:  # only the structure is cached
            index, weights = _final_edges(self.weights, self.major, self.minor, self.layout, conventions)
            entry = find_edge_index(index, conventions.num_nodes, num_targets=conventions.num_targets)
            self.graph = entry.graph.with_weights(weights)
        elif self.graph is None and self.weights is None:
            self.graph = graph_cache.find(
                (self.major, self.minor), _build_pattern, self.layout, conventions
            ).graph
        elif self.graph is None:
            entry = graph_cache.find(tuple(self.tensors()), _build_graph, self.layout, conventions)
            self.weights, self.major, self.minor = entry.copies
            self.graph = entry.graph
        return self.graph

    def explicit(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        index, weights = _final_edges(self.weights, self.major, self.minor, self.layout, self.conventions)
        return index, weights.to(dtype, copy=True)

    def attributes(self, edge_attr: Tensor | None, fill_value: FillValue) -> Tensor | None:
        edge_attr = self.stored_attributes if edge_attr is None else edge_attr
        if edge_attr is None:
            return None
        check_edge_attr(edge_attr, self.minor.shape[0], self.device, "stored entry")
        index = _stored_edges(self.major, self.minor, self.layout, self.conventions)
        if self.conventions.self_loops:
            index, edge_attr = with_loop_attributes(index, edge_attr, fill_value, self.conventions)
        return _in_row_major_order(index, edge_attr, self.layout, self.conventions)[1]

    def in_given_form(self, index: Tensor, values: Tensor) -> Any:
        size = self.conventions.num_receivers, self.conventions.num_nodes
        columns, rows = index
        if self.layout == "SparseTensor":
            # A layer that reads no weights would take them for `edge_attr`.
            value = values if self.conventions.uses_weights or values.dim() > 1 else None
            return SparseTensor(row=rows, col=columns, value=value, sparse_sizes=size, is_sorted=True)
        matrix = torch.sparse_coo_tensor(
            index.flip(0), values, (*size, *values.shape[1:]), is_coalesced=True, check_invariants=False
        )
        # PyG cannot propagate over CSC, so only `with_attention` returns that layout.
        return matrix if self.layout == "coo" else matrix.to_sparse_csr()

    def with_attention(self, index: Tensor, alpha: Tensor) -> Any:
        matrix = self.in_given_form(index, alpha)
        if self.layout == "SparseTensor":
            return matrix
        return matrix.to_sparse_csc() if self.layout == "csc" else matrix, alpha


def _stored_parts(matrix: Tensor, uses_values: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The major indices, the minor indices and the values."""
    if matrix.layout not in _LAYOUT_NAMES or matrix.dim() - matrix.dense_dim() != 2:
        raise TypeError(
            f"a sparse edge_index must be a COO, CSR or CSC matrix of numbers, got layout {matrix.layout}"
        )
    if matrix.layout is torch.sparse_csr:
        return matrix.crow_indices(), matrix.col_indices(), matrix.values()
    if matrix.layout is torch.sparse_csc:
        return matrix.ccol_indices(), matrix.row_indices(), matrix.values()
    if uses_values and matrix.requires_grad:  # only a coalesced matrix passes gradients to its values
        matrix = matrix.coalesce()
        (rows, columns), values = matrix.indices(), matrix.values()
    else:
        (rows, columns), values = stored_coo_entries(matrix)
    return rows, columns, values


def _stored_edges(major: Tensor, minor: Tensor, layout: str, conventions: Conventions) -> Tensor:
    """The checked sources and targets, in the order in which they are stored."""
    major, minor = major.long(), minor.long()
    if layout in ("csr", "csc"):
        major = torch.repeat_interleave(major.diff())
    entries = torch.stack([minor, major] if layout == "csc" else [major, minor])
    check_node_numbers(entries, conventions.num_receivers, conventions.num_nodes)
    return entries.flip(0)


def _in_row_major_order(
    index: Tensor, values: Tensor, layout: str, conventions: Conventions
) -> tuple[Tensor, Tensor]:
    """Repeated entries are added up, except in a `SparseTensor`, where they keep their order."""
    size = max(conventions.num_nodes, conventions.num_receivers)
    if layout != "SparseTensor":
        return coalesce(index, values, size, sort_by_row=False)
    order = (index[1] * size + index[0]).argsort(stable=True)
    return index[:, order], values[order]


def _final_edges(
    values: Tensor | None, major: Tensor, minor: Tensor, layout: str, conventions: Conventions
) -> tuple[Tensor, Tensor]:
    """Sources and targets in row-major order, with PyG's loops, and their final weights."""
    index = _stored_edges(major, minor, layout, conventions)
    values = torch.ones_like(minor) if values is None else values
    values = values.to(accumulator_dtype(values.dtype))
    if conventions.self_loops:
        if layout == "SparseTensor":  # its diagonal is replaced, whereas a torch.sparse one is added to
            off_diagonal = index[0] != index[1]
            index, values = index[:, off_diagonal], values[off_diagonal]
        index = append_loops(index, conventions.num_loops)
        values = torch.cat([values, values.new_full((conventions.num_loops,), conventions.loop_weight)])
    index, values = _in_row_major_order(index, values, layout, conventions)
    if conventions.normalize:
        values = normalized_weights(
            index, values, conventions.num_nodes, "row {} of the sparse matrix edge_index"
        )
    return index, values


def _build_graph(
    values: Tensor | None, major: Tensor, minor: Tensor, layout: str, conventions: Conventions
) -> Graph:
    index, final = _final_edges(values, major, minor, layout, conventions)
    weights = None if values is None else final
    if conventions.num_targets is None:
        return Graph(index, conventions.num_nodes, weights, self_loops=False, normalize=False)
    return Graph.bipartite(index, conventions.num_nodes, conventions.num_targets, weights, normalize=False)


_build_pattern = partial(_build_graph, None)
