"""Node features on their way to a model: rescaled, kept sparse if they are, and not copied needlessly."""

import warnings
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fastfagcn.nn.features import SparseFeatures

Matrix: TypeAlias = np.ndarray | sparse.csr_array

# Features with a smaller share of non-zeros than this are multiplied as a sparse matrix.
SPARSE_SHARE = 0.2
# Columns of larger values, such as ages or prices, saturate the gates unless they are scaled.
LARGE_VALUE = 10.0
_BLOCK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class FeatureScaling:
    """Scales each row to an absolute sum of 1, or maps each column to (x - shift) * factor, or neither."""

    kind: str = "none"
    shift: list[float] | None = None
    factor: list[float] | None = None

    def __call__(self, x: Matrix) -> Matrix:
        """Rescale all of the rows or any selection of them. With kind "none" this returns x itself."""
        if self.kind == "none":
            return x
        if self.kind == "rows":
            sums = abs(x).sum(axis=1)
            factor = (1 / np.where(sums > 0, sums, 1)).astype(np.float32)[:, None]
        else:
            factor = np.array([self.factor], dtype=np.float32)
        if self.shift is not None:
            x = x - np.array([self.shift], dtype=np.float32)
            x *= factor
            return x
        return x.multiply(factor).tocsr() if isinstance(x, sparse.csr_array) else x * factor


def fit_scaling(x: Matrix, kind: str) -> FeatureScaling:
    """Find the scaling in one pass over blocks of rows, so that x may be larger than memory.

    Columns get mean 0 and variance 1. Sparse ones are not centred: their non-zeros get a mean square of 1.
    """
    if kind in ("none", "rows"):
        return FeatureScaling(kind)
    rows, columns = x.shape
    counts, sums, squares = np.zeros((3, columns))
    lowest, highest = np.full(columns, np.inf), np.full(columns, -np.inf)
    step = rows if sparse.issparse(x) else max(_BLOCK_ELEMENTS // columns, 1)
    for start in range(0, rows, step):
        block = x[start : start + step].astype(np.float64)
        counts += (block != 0).sum(axis=0)
        sums += block.sum(axis=0)
        squares += (block * block).sum(axis=0)
        lowest = np.minimum(lowest, _flat(block.min(axis=0)))
        highest = np.maximum(highest, _flat(block.max(axis=0)))
    spread, shift = np.sqrt(squares / np.maximum(counts, 1)), None
    if kind == "auto" and spread.max() <= LARGE_VALUE:
        return FeatureScaling()
    if counts.sum() >= SPARSE_SHARE * rows * columns:
        mean, varies = sums / rows, lowest < highest
        # Rounding gives a constant column a tiny variance, which would blow up any other value in new data.
        spread, shift = np.sqrt(np.maximum(squares / rows - mean**2, 0)) * varies, mean.tolist()
    return FeatureScaling("columns", shift, (1 / np.where(spread > 1e-30, spread, 1)).tolist())


def _flat(values: Matrix) -> np.ndarray:
    return (values if isinstance(values, np.ndarray) else values.toarray()).ravel()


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
