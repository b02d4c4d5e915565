"""Notices new data that is unlike the training data.

There is one rule. A summary of the training data says what share of the nodes had a gap, had each category,
or lay below each of a few values. New data has drifted where such a share differs by much, and by more
than chance allows.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastfagcn.data.arrays import row_blocks, sample_rows
from fastfagcn.data.dataset import Column, Dataset
from fastfagcn.data.encoder import Categories, Encoder
from fastfagcn.data.errors import shown, some_of, warn

# Shares are compared as 2 asin(√share), known as Cohen's h, because chance then moves all of them equally.
# A difference of 0.5 is that between 0% and 6%, or between 50% and 74%.
_LARGE_CHANGE = 0.5
_STANDARD_ERRORS = 4
_DECILES = np.linspace(0, 1, 11)
# Run folders of format 2 stored each column's range, but not the size of the sample behind it. The test for
# drift needs a size, and assumes this one.
_NODES_BEHIND_RANGES = 100
_MOST_SPARSE_COLUMNS = 1000


class Summary(NamedTuple):
    """A column's evenly spaced quantiles, from lowest to highest, and the share of each kind of cell."""

    quantiles: list[float]
    shares: dict[str, float]


@dataclass(frozen=True)
class Profile:
    """A `Summary` of each column, and of the edges of each node, from a sample of `nodes` nodes."""

    nodes: int
    summaries: dict[str, Summary]

    @classmethod
    def of(cls, dataset: Dataset) -> "Profile":
        rows = sample_rows(dataset)
        summaries: dict[str, Summary] = {}
        for name, values, shares in _measure(dataset, rows):
            quantiles = np.quantile(values, _DECILES, method="nearest").tolist() if len(values) else []
            summaries[name] = Summary(quantiles, {kind: round(share, 4) for kind, share in shares.items()})
        return cls(len(rows), summaries)

    @classmethod
    def from_ranges(cls, encoder: Encoder, ranges: Sequence[Sequence[float]]) -> "Profile":
        """From format 2, whose entry for each column begins with its lowest, median and highest value."""
        names = _with_names(encoder).feature_names or []
        summaries: Any = {name: (values[:3], {}) for name, values in zip(names, ranges, strict=False)}
        return cls.from_json({"nodes": _NODES_BEHIND_RANGES, "summaries": summaries})

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Profile":
        """Raises `ValueError` or `TypeError` if `values` have another form than `to_json` gives."""
        stored = cls(**values)
        summaries = {
            name: Summary(list(map(float, quantiles)), {kind: float(s) for kind, s in dict(shares).items()})
            for name, (quantiles, shares) in dict(stored.summaries).items()
        }
        return cls(int(stored.nodes), summaries)

    def warn_of_drift(self, dataset: Dataset) -> None:
        """Give a `DataWarning` that names what has changed. `dataset` was loaded with training's encoder."""
        rows, changes = sample_rows(dataset), dict[str, str]()
        limit = _LARGE_CHANGE + _STANDARD_ERRORS * (1 / max(self.nodes, 1) + 1 / max(len(rows), 1)) ** 0.5
        for name, values, shares in _measure(dataset, rows):
            summary = self.summaries.get(name, Summary([], {}))
            for kind, old, new in _shares_then_and_now(summary, values, shares):
                if 2 * abs(np.arcsin(old**0.5) - np.arcsin(new**0.5)) > limit:
                    changes.setdefault(name, f"is {kind} for {new:.0%} of the nodes, and was for {old:.0%}")
        if names := list(changes):
            details = "; ".join(f"{shown(name)} {changes[name]}" for name in names[:3])
            rest = f"; also {some_of(names[3:])}" if names[3:] else ""
            warn(f"{dataset.name}: is unlike the training data: {details}{rest}")


def _shares_then_and_now(
    summary: Summary, values: np.ndarray, shares: dict[str, float]
) -> Iterator[tuple[str, float, float]]:
    """A kind of cell, with its share in training and in the new `values` and `shares`."""
    yield from ((kind, old, shares.get(kind, 0)) for kind, old in summary.shares.items())
    values = np.sort(values)
    for level, quantile in zip(np.linspace(0, 1, len(summary.quantiles)), summary.quantiles, strict=True):
        # Values that equal the quantile may have been on either side of it, so they count for neither.
        below, up_to = (values.searchsorted(quantile, side) / len(values) for side in ("left", "right"))
        if below > level:
            yield f"below {quantile:g}", level, below
        elif up_to < level:
            yield f"above {quantile:g}", 1 - level, 1 - up_to


def _measure(dataset: Dataset, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray, dict[str, float]]]:
    """For each column of these rows: its name, its numbers, and the shares of its gaps or categories."""
    if not len(rows):
        return
    degrees = np.zeros(dataset.num_nodes, np.int64)
    for _, pairs in row_blocks(dataset.edge_index.T):
        np.add.at(degrees, pairs.ravel(), 1)
    yield "number of edges", degrees[rows], {}
    if dataset.x is None:
        return
    x, encoder = dataset.x[rows], Encoder.of(dataset)
    if sparse.issparse(x) and not 0 < len(encoder.used) <= _MOST_SPARSE_COLUMNS:
        # Like the words of a text, these are many and each is rare, so they are summarised together.
        yield "number of features that are not 0", (x != 0).sum(axis=1), {}
        yield "sum of the features", x.sum(axis=1), {}
        return
    encoder = _with_names(encoder)
    for column, cells in zip(encoder.used, encoder.cells(x).values(), strict=True):
        if isinstance(cells, Categories):
            kinds = ["unseen or rare", *(repr(name) if name else "empty" for name in cells.names)]
            shares = np.bincount(cells.codes + 1, minlength=len(kinds)) / len(rows)
            yield column.name, np.empty(0), dict(zip(kinds, shares.tolist(), strict=True))
        else:
            gaps = np.isnan(cells)
            yield column.name, np.where(gaps, column.fill or 0, cells), {"empty": float(gaps.mean())}


def _with_names(encoder: Encoder) -> Encoder:
    """Features without names count as columns of numbers that are named after their places."""
    columns = encoder.used or [Column(f"feature {k}") for k in range(encoder.num_features)]
    return replace(encoder, columns=columns)
