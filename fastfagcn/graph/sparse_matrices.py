"""The entries of a `torch.sparse` matrix as edges. A row is a target and a column a source."""

import torch
from torch import Tensor

from fastfagcn._compat import stored_coo_entries
from fastfagcn.graph.conventions import is_readable

LAYOUT_NAMES = {torch.sparse_coo: "coo", torch.sparse_csr: "csr", torch.sparse_csc: "csc"}
_WITH_BLOCKS = LAYOUT_NAMES | {torch.sparse_bsr: "csr", torch.sparse_bsc: "csc"}


def stored_parts(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The major indices, which are rows or a compressed layout's offsets, the other ones, and the values."""
    if matrix.layout in (torch.sparse_csr, torch.sparse_bsr):
        return matrix.crow_indices(), matrix.col_indices(), matrix.values()
    if matrix.layout in (torch.sparse_csc, torch.sparse_bsc):
        return matrix.ccol_indices(), matrix.row_indices(), matrix.values()
    if matrix.requires_grad:  # Only a coalesced matrix passes gradients to its values.
        matrix = matrix.coalesce()
        return matrix.indices()[0], matrix.indices()[1], matrix.values()
    (rows, columns), values = stored_coo_entries(matrix)
    return rows, columns, values


def stored_edges(major: Tensor, minor: Tensor, layout: str) -> Tensor:
    """Sources and targets in the order in which they are stored. Their range is not checked."""
    major, minor = major.long(), minor.long()
    if layout in ("csr", "csc"):  # torch's own conversion trusts the offsets, and wrong ones can crash it
        lengths = major.diff()
        if is_readable(major) and ((lengths < 0).any() | (major < 0).any() | (lengths.sum() != len(minor))):
            raise ValueError(f"the offsets of a sparse matrix must rise from 0 to its {len(minor)} entries")
        major = torch.repeat_interleave(lengths)
    return torch.stack([major, minor] if layout == "csc" else [minor, major])


def matrix_entries(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The `edge_index` and the values of a matrix of numbers in any layout. Repeated entries are added up."""
    if not isinstance(matrix, Tensor) or matrix.layout not in _WITH_BLOCKS:
        raise TypeError("matrix must be a torch.sparse tensor: a dense one has .to_sparse()")
    if matrix.dim() != 2 or matrix.dense_dim():
        raise ValueError(f"matrix must have two dimensions, both sparse, got shape {tuple(matrix.shape)}")
    major, minor, values = stored_parts(matrix.coalesce() if matrix.is_sparse else matrix)
    edge_index = stored_edges(major, minor, _WITH_BLOCKS[matrix.layout])
    if values.dim() == 3:  # Each entry is a block, whose numbers are listed row by row.
        rows, columns = values.new_ones(values.shape[1:]).nonzero().t()
        corners = edge_index * edge_index.new_tensor([[values.shape[2]], [values.shape[1]]])
        edge_index = (corners.unsqueeze(2) + torch.stack([columns, rows]).unsqueeze(1)).flatten(1)
    return edge_index, values.flatten()
