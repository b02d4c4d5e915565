"""The rescaling of node features, which training fits once and the run folder records."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fastfagcn.progress import counted
from fastfagcn.sampling.model_input import SPARSE_SHARE, Matrix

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
    for start in counted(range(0, rows, step), "measuring the features"):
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
