"""Sparse matrices as graph arguments. As in PyG they are transposed: a row is a target, a column a source."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import coalesce

from fastfagcn._compat import replaced
from fastfagcn.checks import scale_dtype
from fastfagcn.graph.cache import find_edge_index
from fastfagcn.graph.conventions import Conventions, non_loops, without_loops
from fastfagcn.graph.graph import Graph
from fastfagcn.graph.sparse_matrices import LAYOUT_NAMES, stored_edges, stored_parts
from fastfagcn.nn.pyg.edge_attributes import FillValue, check_edge_attr
from fastfagcn.nn.pyg.edges import Edges, Reading, check_node_numbers


def is_matrix(argument: Any) -> bool:
    if isinstance(argument, Tensor):
        return argument.layout is not torch.strided
    return isinstance(argument, SparseTensor)


class MatrixEdges(Edges):
    """A `torch.sparse` COO, CSR or CSC matrix, or torch-sparse's `SparseTensor`.

    `major` holds the rows, or the offsets of a compressed layout, and `minor` each entry's other index.
    """

    tensor_names = ("weights", "major", "minor")
    stored_attributes: Tensor | None = None  # the values, for a layer that does not take them as weights

    def __init__(
        self, matrix: Any, weights: Tensor | None, reading: Reading, uses_weights: bool = True
    ) -> None:
        self.argument, (self.conventions, self.num_nodes, self.num_targets) = matrix, reading
        shape = tuple(matrix.shape if isinstance(matrix, Tensor) else matrix.sizes())
        if (shape if uses_weights else shape[:2]) != self.counts[::-1]:
            hint = "" if self.size else "; for a rectangular one use fastfagcn.Graph(..., num_targets=...)"
            raise ValueError(
                f"edge_index is a sparse matrix of shape {shape}, but x has {self.num_nodes} nodes, "
                f"so it must be {self.counts[::-1]}{hint}"
            )
        if not isinstance(matrix, Tensor):
            (self.major, self.minor, values), self.layout = matrix.coo(), "SparseTensor"
        elif matrix.layout in LAYOUT_NAMES and matrix.dim() - matrix.dense_dim() == 2:
            self.major, self.minor, values = stored_parts(matrix if weights is None else matrix.detach())
            self.layout = LAYOUT_NAMES[matrix.layout]
        else:
            raise TypeError("a sparse edge_index must be a COO, CSR or CSC matrix of numbers")
        self.device = self.minor.device
        if uses_weights:
            values = torch.ones_like(self.minor, dtype=torch.bool) if values is None else values
            self._take_weights(values if weights is None else weights, self.minor.shape[0])
        elif values is not None and (values.dim() > 1 or self.layout == "SparseTensor"):
            # A torch.sparse matrix cannot be without values, so PyG takes only its vectors for attributes.
            self.stored_attributes = values

    def prepare(self, x: Tensor) -> Graph:
        if self.is_trained:  # Such weights are read on every call, and only the edges are prepared.
            index, weights = self.explicit(scale_dtype(x.device))
            return find_edge_index(index, Conventions(), *self.counts).graph.with_weights(weights)
        return self._prepare_constant(scale_dtype(x.device)) if self.graph is None else self.graph

    def explicit(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        index = self._checked_index()
        values = torch.ones_like(self.minor) if self.weights is None else self.weights
        # PyG replaces the diagonal of a SparseTensor, whereas it adds to that of a torch.sparse matrix.
        if self.conventions.self_loops and self.layout == "SparseTensor":
            index, values = without_loops(index), values[non_loops(index)]
        conventions = replaced(self.conventions, keeps_given_loops=True)
        final = conventions.weighed(index, values, self.num_loops, "the row sums of the matrix edge_index")
        index, weights = self._in_row_major_order(*final)
        return index, weights.to(dtype, copy=True)

    def attributes(self, edge_attr: Tensor | None, fill_value: FillValue) -> Tensor | None:
        edge_attr = self.stored_attributes if edge_attr is None else edge_attr
        if edge_attr is None:
            return None
        check_edge_attr(edge_attr, self.minor.shape[0], self.device, "stored entry")
        index = self._checked_index()
        if self.conventions.self_loops:
            edge_attr = self._replace_loops(index, edge_attr, fill_value)
        return self._in_row_major_order(self.conventions.with_loops(index, self.num_loops), edge_attr)[1]

    def _checked_index(self) -> Tensor:
        index = stored_edges(self.major, self.minor, self.layout)
        check_node_numbers(index, *self.counts)
        return index

    def _in_row_major_order(self, index: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Repeated entries are added up, except in a `SparseTensor`, where they keep their order."""
        if self.layout != "SparseTensor":
            return coalesce(index, values, max(self.counts), sort_by_row=False)
        order = (index[1] * max(self.counts) + index[0]).argsort(stable=True)
        return index[:, order], values[order]

    def in_given_form(self, index: Tensor, values: Tensor) -> Any:
        size = self.counts[::-1]
        if self.layout == "SparseTensor":
            # A layer that reads no weights would take them for `edge_attr`.
            value = values if self.weights is not None or values.dim() > 1 else None
            return SparseTensor(row=index[1], col=index[0], value=value, sparse_sizes=size, is_sorted=True)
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
