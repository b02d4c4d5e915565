"""Recognises the training graph when it is given again, in whatever order its nodes and edges come.

Only there do a run's split and training labels apply. Equal ids do not prove it: most graphs have a node 0.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from fastfagcn.data import Dataset, Split
from fastfagcn.data.ids import as_integers
from fastfagcn.progress import stage
from fastfagcn.training.task import training_labels

_BLOCK = 1 << 16
# The features of about this many nodes are compared, since all of them may be slow to read.
_COMPARED_NODES = 20_000
_ODD = np.uint64(0x9E3779B97F4A7C15)


class KnownNodes(NamedTuple):
    """For each node, its part of a run's split as a place in `Split`, and its training label; or -1."""

    parts: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, y: np.ndarray, split: Split) -> "KnownNodes":
        parts = np.full(len(y), -1, np.int8)
        for place, nodes in enumerate(split):
            parts[nodes] = place
        return cls(parts, training_labels(y, split))


def node_keys(dataset: Dataset) -> np.ndarray:
    """A uint64 for each node, which looks random and depends on its id alone."""
    if dataset.ids is None:
        return pd.util.hash_array(np.arange(dataset.num_nodes))
    numbers = as_integers(pa.array(dataset.ids, pa.large_string()))
    return pd.util.hash_array(np.asarray(dataset.ids, object) if numbers is None else numbers)


@stage("taking the graph's fingerprint")
def fingerprint(dataset: Dataset) -> int:
    """A hash of the ids, the edges and the features. As a sum, it does not depend on their order."""
    keys = node_keys(dataset)
    total = int(keys.sum())
    for start in range(0, dataset.num_edges, _BLOCK):
        sources, targets = keys[dataset.edge_index[:, start : start + _BLOCK]]
        total += int((sources * (targets >> np.uint64(1))).sum())
    if dataset.x is not None:
        compared = np.flatnonzero(keys % np.uint64(dataset.num_nodes // _COMPARED_NODES + 1) == 0)
        step = len(keys) if sparse.issparse(dataset.x) else max(_BLOCK // max(dataset.num_features, 1), 1)
        for nodes in np.split(compared, range(step, len(compared), step)):
            cells = sparse.coo_array(dataset.x[nodes])
            places = keys[nodes][cells.row] + cells.col.astype(np.uint64) * _ODD
            total += int((places * cells.data.view(np.uint32)).sum())
    return total % 2**64
