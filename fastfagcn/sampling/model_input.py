"""NumPy and SciPy features as a model's input: kept sparse if they are, and not copied needlessly."""

import warnings
from typing import TypeAlias

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fastfagcn.nn.features import SparseFeatures

Matrix: TypeAlias = np.ndarray | sparse.csr_array

# Features with a smaller share of non-zeros than this are multiplied as a sparse matrix.
SPARSE_SHARE = 0.2


def as_tensor(array: np.ndarray) -> Tensor:
    """Share the array's memory. It may be a read-only memory map, since training never writes to its data."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(np.ascontiguousarray(array))


def count_nonzeros(x: Matrix) -> int:
    return int(x.nnz if isinstance(x, sparse.csr_array) else np.count_nonzero(x))


def is_mostly_zero(x: Matrix) -> bool:
    return count_nonzeros(x) < SPARSE_SHARE * x.shape[0] * x.shape[1]


def model_input(x: Matrix, device: torch.device) -> Tensor | SparseFeatures:
    """The features in the form that is quickest to multiply, whichever form they were stored in."""
    if not is_mostly_zero(x):
        return as_tensor(x.toarray() if isinstance(x, sparse.csr_array) else x).to(device)
    csr = sparse.csr_array(x)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta|Sparse invariant checks")
        rows, columns, values = (as_tensor(part).to(device) for part in (csr.indptr, csr.indices, csr.data))
        return SparseFeatures(
            torch.sparse_csr_tensor(rows, columns, values, csr.shape, check_invariants=False)
        )
