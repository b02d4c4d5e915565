"""The rescaling of node features, which training fits once and the run folder records."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtri

from fastfagcn.progress import counted
from fastfagcn.sampling.model_input import SPARSE_SHARE, Matrix, is_mostly_zero

# Values outside these sizes, such as prices or tiny rates, saturate the gates or are lost among the others.
LARGE_VALUE, SMALL_VALUE = 10.0, 1e-3
# A column is lopsided if it correlates less than this with its own ranks on a normal scale. A uniform column
# has 0.98, and a log-normal one 0.76. With a single large outlier it has nearly 0.
_LEAST_CORRELATION = 0.85
# It is lopsided too if a quarter of its distinct values span less than this share of its standard deviation,
# as they do beside a code such as -9999.
_LEAST_SPAN = 0.05
_MEASURED_SHARE = 0.8
_KNOTS, _RANKED_ROWS, _BLOCK_ELEMENTS = 65, 1 << 14, 1 << 22


class Curve(NamedTuple):
    """Takes a column to its ranks on a normal scale, by straight lines between knots. 0 stays 0."""

    column: int
    knots: list[float]
    scores: list[float]


@dataclass(frozen=True)
class FeatureScaling:
    """Scales each row to an absolute sum of 1, or maps each column to (x - shift) * factor, or neither.

    Before that, the lopsided columns go through their `curves`.
    """

    kind: str = "none"
    shift: list[float] | None = None
    factor: list[float] | None = None
    curves: list[Curve] = field(default_factory=list)

    def __call__(self, x: Matrix) -> Matrix:
        """Rescale all of the rows or any selection of them. With kind "none" this returns x itself."""
        if self.kind == "none":
            return x
        x = _through_curves(x, self.curves)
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


def _through_curves(x: Matrix, curves: list[Curve]) -> Matrix:
    if not curves:
        return x
    x = x.copy() if isinstance(x, np.ndarray) else x.tocsc()
    for column, knots, scores in curves:
        values = _stored_values(x, column)
        values[:] = np.interp(values, knots, scores)
    return x if isinstance(x, np.ndarray) else x.tocsr()


def _stored_values(x: np.ndarray | sparse.csc_array, column: int) -> np.ndarray:
    return x[:, column] if isinstance(x, np.ndarray) else x.data[x.indptr[column] : x.indptr[column + 1]]


class _Moments(NamedTuple):
    """Of each column. `size` is the root mean square of its non-zeros."""

    nonzeros: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    size: np.ndarray
    is_flag: np.ndarray


def fit_scaling(x: Matrix | None, kind: str) -> FeatureScaling:
    """Find the scaling from blocks of rows, so that x may be larger than memory.

    Columns get mean 0 and variance 1. Sparse ones are not centred: their non-zeros get a mean square of 1.
    "auto" first ranks the lopsided columns. It leaves alone what gains nothing: columns of 0 and 1, sparse
    columns of ordinary size, such as the weights of words, and columns that are all about standard already.
    """
    if x is None or not x.shape[1]:
        return FeatureScaling()
    if kind in ("none", "rows"):
        return FeatureScaling(kind)
    moments, curves = _measure(x, []), []
    chosen = ~moments.is_flag if kind == "auto" else np.full(x.shape[1], True)
    # Among sparse columns, such as the counts of words, one that nearly every row has is a measurement.
    is_dense = moments.nonzeros >= _MEASURED_SHARE * x.shape[0]
    is_dense |= moments.nonzeros[chosen].sum() >= SPARSE_SHARE * x.shape[0] * chosen.sum()
    if kind == "auto":
        doubted = chosen & (moments.spread > 0) & (is_dense | (moments.size > LARGE_VALUE))
        if curves := _fit_curves(x, np.flatnonzero(doubted), moments.spread):
            moments = _measure(x, curves)
    spread, is_centred = np.where(is_dense, moments.spread, moments.size), chosen & is_dense
    shift = (moments.mean * is_centred).tolist() if is_centred.any() else None
    is_standard = (abs(moments.mean) <= 1) & (spread >= 0.5) & (spread <= 2)
    is_usual = np.where(is_dense, is_standard, (spread >= SMALL_VALUE) & (spread <= LARGE_VALUE))
    if kind == "auto" and is_usual[chosen].all() and not curves:
        return FeatureScaling()
    factor = 1 / np.where(chosen & (spread > 1e-30), spread, 1)
    return FeatureScaling("columns", shift, factor.tolist(), curves)


def _measure(x: Matrix, curves: list[Curve]) -> _Moments:
    rows, columns = x.shape
    counts, sums, squares = np.zeros((3, columns))
    lowest, highest = np.full(columns, np.inf), np.full(columns, -np.inf)
    step = rows if sparse.issparse(x) else max(_BLOCK_ELEMENTS // columns, 1)
    for start in counted(range(0, rows, step), "measuring the features"):
        block = _through_curves(x[start : start + step], curves).astype(np.float64)
        counts += (block != 0).sum(axis=0)
        sums += block.sum(axis=0)
        squares += (block * block).sum(axis=0)
        lowest = np.minimum(lowest, _flat(block.min(axis=0)))
        highest = np.maximum(highest, _flat(block.max(axis=0)))
    mean = sums / rows
    # Rounding gives a constant column a tiny variance, which would blow up any other value in new data.
    spread = np.sqrt(np.maximum(squares / rows - mean**2, 0)) * (lowest < highest)
    is_flag = (lowest == 0) & (highest <= 1) & (sums == counts)
    return _Moments(counts, mean, spread, np.sqrt(squares / np.maximum(counts, 1)), is_flag)


def _fit_curves(x: Matrix, columns: np.ndarray, spreads: np.ndarray) -> list[Curve]:
    """A curve for each of these columns that is lopsided, from evenly spaced rows."""
    if not len(columns):
        return []
    sample = x[:: x.shape[0] // _RANKED_ROWS + 1] if isinstance(x, np.ndarray) else x.tocsc()
    rows, curves = sample.shape[0], []
    for column in columns:
        stored = _stored_values(sample, column)
        values, places = np.unique(np.append(stored, 0), return_inverse=True)
        # A sparse column's zeros are not stored, so the appended zero stands for them all.
        counts = np.bincount(places, np.append(np.ones(len(stored)), rows - len(stored)))
        values, shares = values[counts > 0].astype(np.float64), counts[counts > 0] / rows
        scores = ndtri(shares.cumsum() - shares / 2)
        scores -= shares @ scores
        # The spread is that of all rows, so an outlier that the sample missed still counts.
        correlation = shares @ (values * scores) / (spreads[column] * np.sqrt(shares @ scores**2) or np.inf)
        span = np.diff(np.quantile(values, np.linspace(0, 1, 5))).min() / spreads[column]
        if len(values) > 1 and (correlation < _LEAST_CORRELATION or span < _LEAST_SPAN):
            kept = np.searchsorted(scores, np.linspace(scores[0], scores[-1], _KNOTS)).clip(
                max=len(values) - 1
            )
            kept = np.union1d(kept, np.flatnonzero(values == 0))
            knots, scores = values[kept], scores[kept]
            curves.append(Curve(int(column), knots.tolist(), (scores - np.interp(0, knots, scores)).tolist()))
    return curves


def _flat(values: Matrix) -> np.ndarray:
    return (values if isinstance(values, np.ndarray) else values.toarray()).ravel()
