"""The rescaling of node features, which training fits once and the run folder records."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fastfagcn.progress import counted
from fastfagcn.sampling.model_input import SPARSE_SHARE, Matrix, is_mostly_zero

# Values outside these sizes, such as prices or tiny rates, saturate the gates or are lost among the others.
LARGE_VALUE, SMALL_VALUE = 10.0, 1e-3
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
            shift = np.array([self.shift], dtype=np.float32)
            if isinstance(x, np.ndarray) or not is_mostly_zero(shift):
                x = x - shift
                x *= factor
                return x
            # A few measurements beside a bag of words: only their columns fill up.
            x = x - sparse.csr_array(np.ones((x.shape[0], 1), np.float32)) @ sparse.csr_array(shift)
        return x.multiply(factor).tocsr() if isinstance(x, sparse.csr_array) else x * factor


def fit_scaling(x: Matrix | None, kind: str) -> FeatureScaling:
    """Find the scaling in one pass over blocks of rows, so that x may be larger than memory.

    Columns get mean 0 and variance 1. Sparse ones are not centred: their non-zeros get a mean square of 1.
    "auto" leaves alone what gains nothing: columns of 0 and 1, sparse columns of ordinary size, such as
    the weights of words, and columns that are all about standard already.
    """
    if x is None or not x.shape[1]:
        return FeatureScaling()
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
    is_flag = (lowest == 0) & (highest <= 1) & (sums == counts)
    chosen = ~is_flag if kind == "auto" else np.full(columns, True)
    if counts[chosen].sum() >= SPARSE_SHARE * rows * chosen.sum():
        mean, varies = sums / rows, lowest < highest
        # Rounding gives a constant column a tiny variance, which would blow up any other value in new data.
        spread = np.sqrt(np.maximum(squares / rows - mean**2, 0)) * varies
        shift, is_usual = (mean * chosen).tolist(), (abs(mean) <= 1) & (spread >= 0.5) & (spread <= 2)
    else:
        spread = np.sqrt(squares / np.maximum(counts, 1))
        shift, is_usual = None, (spread >= SMALL_VALUE) & (spread <= LARGE_VALUE)
    if kind == "auto" and is_usual[chosen].all():
        return FeatureScaling()
    return FeatureScaling("columns", shift, (1 / np.where(chosen & (spread > 1e-30), spread, 1)).tolist())


def _flat(values: Matrix) -> np.ndarray:
    return (values if isinstance(values, np.ndarray) else values.toarray()).ravel()
