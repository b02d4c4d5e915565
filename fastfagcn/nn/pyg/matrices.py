"""Sparse matrices as graph arguments. As in PyG they are transposed: a row is a target, a column a source."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import coalesce, sort_edge_index

from fastfagcn._compat import stored_coo_entries
from fastfagcn.checks import accumulator_dtype
from fastfagcn.graph.cache import find_edge_index, graph_cache
from fastfagcn.graph.graph import Graph
from fastfagcn.graph.weighting import inverse_sqrt, weighted_degrees
from fastfagcn.nn.pyg.edges import Conventions, Edges, check_node_numbers

_LAYOUT_NAMES = {torch.sparse_coo: "coo", torch.sparse_csr: "csr", torch.sparse_csc: "csc"}


class MatrixEdges(Edges):
    """A `torch.sparse` COO, CSR or CSC matrix, or torch-sparse's `SparseTensor`.

    `major` holds the rows, or the offsets of a compressed layout, and `minor` each entry's other index.
    """

    tensor_names = ("weights", "major", "minor")
    weights: Tensor

    def __init__(self, matrix: Any, weights: Tensor | None, conventions: Conventions) -> None:
        shape = tuple(matrix.shape if isinstance(matrix, Tensor) else matrix.sizes())
        nodes = conventions.num_nodes
        if shape != (nodes, nodes):
            raise ValueError(
                f"edge_index is a sparse matrix of shape {shape}, but x has {nodes} nodes, so it must be "
                f"({nodes}, {nodes}); for a rectangular one use fastfagcn.Graph(..., num_targets=...)"
            )
        if isinstance(matrix, Tensor):
            self.major, self.minor, values = _stored_parts(matrix, uses_values=weights is None)
            self.layout = _LAYOUT_NAMES[matrix.layout]
        else:
            self.major, self.minor, values = matrix.coo()
            self.layout = "SparseTensor"
            values = torch.ones_like(self.minor, dtype=torch.bool) if values is None else values
        self.argument, self.conventions, self.device = matrix, conventions, self.minor.device
        self.take_weights(values if weights is None else weights, self.minor.shape[0])

    def prepare(self, x: Tensor) -> Graph:
        if self.graph is None and self.is_trained:  # only the structure is cached
            index, weights = _final_edges(self.weights, self.major, self.minor, self.layout, self.conventions)
            entry = find_edge_index(index, *Conventions(self.conventions.num_nodes))
            self.graph = entry.graph.with_weights(weights)
        elif self.graph is None:
            entry = graph_cache.find(tuple(self.tensors()), _build_graph, self.layout, self.conventions)
            self.weights, self.major, self.minor = entry.copies
            self.graph = entry.graph
        return self.graph

    def explicit(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        index, weights = _final_edges(self.weights, self.major, self.minor, self.layout, self.conventions)
        return index, weights.to(dtype, copy=True)

    def in_given_form(self, index: Tensor, values: Tensor) -> Any:
        size = (self.conventions.num_nodes,) * 2
        columns, rows = index
        if self.layout == "SparseTensor":
            return SparseTensor(row=rows, col=columns, value=values, sparse_sizes=size, is_sorted=True)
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
    if matrix.layout not in _LAYOUT_NAMES or matrix.dense_dim():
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


def _final_edges(
    values: Tensor, major: Tensor, minor: Tensor, layout: str, conventions: Conventions
) -> tuple[Tensor, Tensor]:
    """Sources and targets in row-major order, with PyG's loops, and their final weights."""
    num_nodes = conventions.num_nodes
    major, minor, values = major.long(), minor.long(), values.to(accumulator_dtype(values.dtype))
    if layout in ("csr", "csc"):
        major = torch.repeat_interleave(major.diff())
    entries = torch.stack([minor, major] if layout == "csc" else [major, minor])
    check_node_numbers(entries, num_nodes)
    if conventions.self_loops:
        if layout == "SparseTensor":  # its diagonal is set to 1, whereas a torch.sparse one is increased by 1
            off_diagonal = major != minor
            entries, values = entries[:, off_diagonal], values[off_diagonal]
        entries = torch.cat([entries, torch.arange(num_nodes, device=entries.device).expand(2, -1)], 1)
        values = torch.cat([values, values.new_ones(num_nodes)])
    entries, values = (sort_edge_index if layout == "SparseTensor" else coalesce)(entries, values, num_nodes)
    index = entries.flip(0)
    return index, _normalized(index, values, num_nodes) if conventions.normalize else values


def _normalized(index: Tensor, values: Tensor, num_nodes: int) -> Tensor:
    degrees = weighted_degrees(index[1], values, num_nodes)
    if (degrees < 0).any():
        row = int(degrees.argmin())
        raise ValueError(
            f"row {row} of the sparse matrix edge_index has the negative degree {degrees[row].item():g}, "
            "which cannot be normalised: use normalize=False for signed weights"
        )
    scale, (sources, targets) = inverse_sqrt(degrees), index
    return scale[sources] * values * scale[targets]


def _build_graph(
    values: Tensor, major: Tensor, minor: Tensor, layout: str, conventions: Conventions
) -> Graph:
    index, weights = _final_edges(values, major, minor, layout, conventions)
    return Graph(index, conventions.num_nodes, weights, self_loops=False, normalize=False)
