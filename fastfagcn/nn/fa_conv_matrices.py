"""Sparse matrices as graph arguments. As in PyG they are transposed: a row is a target, a column a source."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import coalesce, sort_edge_index

from fastfagcn.checks import accumulator_dtype
from fastfagcn.graph.cache import find_edge_index, graph_cache
from fastfagcn.graph.graph import Graph
from fastfagcn.graph.weighting import inverse_sqrt, weighted_degrees
from fastfagcn.nn.fa_conv_edges import Edges, check_node_numbers, weights_per_edge

_LAYOUT_NAMES = {torch.sparse_coo: "coo", torch.sparse_csr: "csr", torch.sparse_csc: "csc"}


class _Conventions(NamedTuple):
    layout: str  # one of _LAYOUT_NAMES, or "SparseTensor"
    num_nodes: int
    self_loops: bool
    normalize: bool


class MatrixEdges(Edges):
    """A `torch.sparse` COO, CSR or CSC matrix, or torch-sparse's `SparseTensor`.

    `tensors` is the values, if there are any, and then the layout's two index vectors.
    """

    def __init__(
        self, matrix: Any, weights: Tensor | None, num_nodes: int, self_loops: bool, normalize: bool
    ) -> None:
        shape = tuple(matrix.shape if isinstance(matrix, Tensor) else matrix.sizes())
        if shape != (num_nodes, num_nodes):
            raise ValueError(
                f"edge_index is a sparse matrix of shape {shape}, but x has {num_nodes} nodes, so it must be "
                f"({num_nodes}, {num_nodes}); for a rectangular one use fastfagcn.Graph(..., num_targets=...)"
            )
        if isinstance(matrix, Tensor):
            layout, (values, *indices) = (
                _LAYOUT_NAMES.get(matrix.layout, ""),
                _stored_parts(matrix, weights is None),
            )
        else:
            layout, (*indices, values) = "SparseTensor", matrix.coo()
            if normalize and values is not None:
                raise ValueError(
                    "edge_index is a SparseTensor with values, which normalize=True does not use: "
                    "call set_value(None) on it, or use normalize=False"
                )
            if not normalize and values is None and weights is None:
                raise ValueError("with normalize=False, pass edge_weight or a SparseTensor that has values")
        num_entries, device = indices[1].shape[0], indices[1].device
        if weights is not None or values is not None:
            self.weights = weights_per_edge(values if weights is None else weights, num_entries, device)
        self.tensors = (*indices,) if self.weights is None else (self.weights.expand(num_entries), *indices)
        self.num_nodes = num_nodes
        self.conventions = _Conventions(layout, num_nodes, self_loops, normalize)

    def prepare(self) -> Graph:
        if self.graph is None and self.tensors[0].requires_grad:  # only the structure is cached
            index, weights = _final_edges(self.tensors, self.conventions)
            self.graph = find_edge_index(index, self.num_nodes, False, False, False).graph.with_weights(
                weights
            )
        elif self.graph is None:
            entry = graph_cache.find(self.tensors, _build_graph, self.conventions)
            self.tensors, self.graph = entry.copies, entry.graph
        return self.graph

    def explicit(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        index, weights = _final_edges(self.tensors, self.conventions)
        return index, weights.to(dtype, copy=True)

    def adjacency(self, listed: Tensor, values: Tensor) -> Any:
        layout, size = self.conventions.layout, (self.num_nodes, self.num_nodes)
        columns, rows = listed
        if layout == "SparseTensor":
            return SparseTensor(row=rows, col=columns, value=values, sparse_sizes=size, is_sorted=True)
        matrix = torch.sparse_coo_tensor(
            listed.flip(0), values, (*size, *values.shape[1:]), is_coalesced=True, check_invariants=False
        )
        # PyG propagates over rows, so a CSC matrix becomes one again only for the caller.
        return matrix if layout == "coo" else matrix.to_sparse_csr()

    def with_attention(self, listed: Tensor, alpha: Tensor) -> Any:
        layout = self.conventions.layout
        matrix = self.adjacency(listed, alpha)
        if layout == "SparseTensor":
            return matrix
        return matrix.to_sparse_csc() if layout == "csc" else matrix, alpha


def _stored_parts(matrix: Tensor, uses_values: bool) -> tuple[Tensor, Tensor, Tensor]:
    if matrix.layout not in _LAYOUT_NAMES or matrix.dense_dim():
        raise TypeError(
            f"a sparse edge_index must be a COO, CSR or CSC matrix of numbers, got layout {matrix.layout}"
        )
    if matrix.layout is torch.sparse_csr:
        return matrix.values(), matrix.crow_indices(), matrix.col_indices()
    if matrix.layout is torch.sparse_csc:
        return matrix.values(), matrix.ccol_indices(), matrix.row_indices()
    if uses_values and matrix.requires_grad:  # only a coalesced matrix passes gradients to its values
        matrix = matrix.coalesce()
        return matrix.values(), *matrix.indices()  # type: ignore[return-value]
    return matrix._values(), *matrix._indices()  # type: ignore[return-value]


def _row_major_entries(tensors: tuple[Tensor, ...], conventions: _Conventions) -> tuple[Tensor, Tensor]:
    """Rows and columns as (2, E'), and their values, with the loops that PyG gives this kind of matrix."""
    layout, num_nodes, self_loops, _ = conventions
    major, minor = tensors[-2].long(), tensors[-1].long()
    if layout in ("csr", "csc"):
        major = torch.repeat_interleave(major.diff())
    entries = torch.stack([minor, major] if layout == "csc" else [major, minor])
    check_node_numbers(entries, num_nodes)
    values = tensors[0] if len(tensors) == 3 else torch.ones_like(minor)
    values = values.to(accumulator_dtype(values.dtype))
    if self_loops:
        if layout == "SparseTensor":  # its diagonal is set to 1, whereas a torch.sparse one is increased by 1
            off_diagonal = major != minor
            entries, values = entries[:, off_diagonal], values[off_diagonal]
        entries = torch.cat([entries, torch.arange(num_nodes, device=entries.device).expand(2, -1)], 1)
        values = torch.cat([values, values.new_ones(num_nodes)])
    return (sort_edge_index if layout == "SparseTensor" else coalesce)(entries, values, num_nodes)


def _final_edges(tensors: tuple[Tensor, ...], conventions: _Conventions) -> tuple[Tensor, Tensor]:
    entries, values = _row_major_entries(tensors, conventions)
    index, num_nodes = entries.flip(0), conventions.num_nodes
    if not conventions.normalize:
        return index, values
    degrees = weighted_degrees(index, values, num_nodes, 0.0, num_nodes)
    if (degrees < 0).any():
        row = int(degrees.argmin())
        raise ValueError(
            f"row {row} of the sparse matrix edge_index has the negative degree {degrees[row].item():g}, "
            "which cannot be normalised: use normalize=False for signed weights"
        )
    scale = inverse_sqrt(degrees)
    return index, scale[index[0]] * values * scale[index[1]]


def _build_graph(*arguments: Any) -> Graph:
    conventions = arguments[-1]
    index, weights = _final_edges(arguments[:-1], conventions)
    return Graph(index, conventions.num_nodes, weights, self_loops=False, normalize=False)
