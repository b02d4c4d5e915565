"""Recognises the training graph when it is given again, in any order, and with nodes or edges changed.

Only there do a run's split and training labels apply. Equal ids do not prove it: most graphs have a node 0.
So a run keeps a sketch of some nodes, and their neighbours and their features each say "same", "other" or
nothing. If those that speak disagree, or none speaks, there is doubt.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from fastfagcn.data import Dataset, Split
from fastfagcn.data.arrays import row_blocks
from fastfagcn.data.ids import as_integers
from fastfagcn.nn.node_inputs import HIDDEN
from fastfagcn.progress import stage

# A sketch has this many of the first nodes, which a small graph's ids would reuse, and as many from all over.
_SKETCHED_NODES = 1 << 13
_FEATURE_GROUPS = 8
_BLOCK_VALUES = 1 << 20
_NO_NEIGHBOR = np.iinfo(np.int64).max
# With fewer nodes than this, two graphs can agree by chance.
_LEAST_NODES = 10
# Of the neighbours, this share in common beyond chance means the same graph, or another.
_SAME_EDGES, _OTHER_EDGES = 0.5, 0.1
# How a group of columns correlates in rank with its old self, if it is unchanged, changed or unrelated.
_UNCHANGED, _CHANGED, _UNRELATED = 0.8, 0.5, 0.2


class KnownNodes(NamedTuple):
    """For each node, its part of a run's split as a place in `Split`, and its training label; or -1."""

    parts: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, y: np.ndarray, split: Split) -> "KnownNodes":
        parts = np.full(len(y), -1, np.int8)
        for place, nodes in enumerate(split):
            parts[nodes] = place
        return cls(parts, np.where(parts == 0, y, HIDDEN).astype(np.int32))

    def at(self, places: np.ndarray) -> "KnownNodes":
        """For the nodes of an updated graph, from `places_in_training`."""
        return KnownNodes(
            *(np.where(places >= 0, values[places], -1).astype(values.dtype) for values in self)
        )


def node_keys(dataset: Dataset) -> np.ndarray:
    """A uint64 for each node, which looks random and depends on its id alone."""
    if dataset.ids is None:
        return pd.util.hash_array(np.arange(dataset.num_nodes))
    numbers = as_integers(pa.array(dataset.ids, pa.large_string()))
    return pd.util.hash_array(np.asarray(dataset.ids, object) if numbers is None else numbers)


def places_in_training(dataset: Dataset, ids: list[str] | None, num_nodes: int) -> np.ndarray:
    """For each node, the place of its id among the `num_nodes` of training, or -1."""
    before, now = (
        pd.RangeIndex(count) if names is None else pd.Index(names)
        for names, count in ((ids, num_nodes), (dataset.ids, dataset.num_nodes))
    )
    if (ids is None) != (dataset.ids is None):
        before, now = before.astype(str), now.astype(str)
    return before.get_indexer(now)


class Sketch(NamedTuple):
    """Some nodes of a graph.

    Attributes:
        places: Where they were in the training graph.
        neighbors: The least hash among each one's neighbours. Two graphs agree on it for about the share of
            the neighbours that they have in common.
        features: Their features, summed in a few groups of columns.
    """

    places: np.ndarray
    neighbors: np.ndarray
    features: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset) -> "Sketch":
        places = np.arange(dataset.num_nodes)
        nodes = np.union1d(places[:_SKETCHED_NODES], places[:: len(places) // _SKETCHED_NODES + 1])
        return _sketch(dataset, places, nodes)

    def recognises(self, dataset: Dataset, places: np.ndarray) -> bool | None:
        """Whether this is the sketched graph, or None in doubt. `places` is from `places_in_training`."""
        if not (places >= 0).any():
            return False
        nodes = pd.Index(places).where(places >= 0, -1 - np.arange(len(places))).get_indexer(self.places)
        old, new = Sketch(*(part[nodes >= 0] for part in self)), _sketch(dataset, places, nodes[nodes >= 0])
        if all(map(np.array_equal, self, new)):
            return True
        # A neighbour that has left the graph, or a node that has lost all edges, is no sign of another graph.
        is_telling = np.isin(old.neighbors, _hashes(places[places >= 0])) & (new.neighbors != _NO_NEIGHBOR)
        votes = {
            _compare_neighbors(old.neighbors[is_telling], new.neighbors[is_telling]),
            _compare_features(old.features, new.features, np.array_equal(self.neighbors, new.neighbors)),
        } - {None}
        return votes.pop() if len(votes) == 1 else None


def _hashes(places: np.ndarray) -> np.ndarray:
    """A hash of each node. New nodes get the largest, so that they are never a node's least neighbour."""
    return np.where(places >= 0, pd.util.hash_array(places.astype(np.int64)).view(np.int64), _NO_NEIGHBOR)


@stage("sketching the graph")
def _sketch(dataset: Dataset, places: np.ndarray, nodes: np.ndarray) -> Sketch:
    row_of = np.full(dataset.num_nodes, -1, np.int32)
    row_of[nodes] = np.arange(len(nodes))
    neighbors = np.full(len(nodes), _NO_NEIGHBOR)
    for _, pairs in row_blocks(dataset.edge_index.T):
        for own, other in (pairs.T, pairs.T[::-1]):
            is_kept = (row_of[own] >= 0) & (own != other)
            np.minimum.at(neighbors, row_of[own[is_kept]], _hashes(places[other[is_kept]]))
    features = np.zeros((len(nodes), _FEATURE_GROUPS))
    if (x := dataset.x) is not None:
        step = max(_BLOCK_VALUES // (1 if sparse.issparse(x) else max(dataset.num_features, 1)), 1)
        for start in range(0, len(nodes), step):
            cells = sparse.coo_array(x[nodes[start : start + step]])
            np.add.at(features, (start + cells.row, cells.col % _FEATURE_GROUPS), cells.data.astype(float))
    return Sketch(places[nodes].astype(np.int64), neighbors, features)


def _compare_neighbors(old: np.ndarray, new: np.ndarray) -> bool | None:
    if len(old) < _LEAST_NODES:
        return None
    # Hubs are many nodes' neighbours in any graph, so some agreement is to be expected.
    old_shares, new_shares = (pd.Series(each).value_counts(normalize=True) for each in (old, new))
    chance = (old_shares * new_shares).sum()
    beyond_chance, room = (old == new).mean() - chance, 1 - chance
    if beyond_chance > _SAME_EDGES * room:
        return True
    return False if beyond_chance < _OTHER_EDGES * room else None


def _compare_features(old: np.ndarray, new: np.ndarray, has_same_edges: bool) -> bool | None:
    varies = (old != old[:1]).any(0) & (new != new[:1]).any(0)
    if not varies.any():
        return None
    if len(old) < _LEAST_NODES:
        return None if (old == new)[:, varies].all(0).any() else False
    old_ranks, new_ranks = (pd.DataFrame(each[:, varies]).rank() for each in (old, new))
    correlations = old_ranks.corrwith(new_ranks)
    if correlations.max() < min(_CHANGED + len(old) ** -0.5, _UNCHANGED):  # Few nodes correlate by chance.
        return False
    # Two unrelated grids have the very same edges and coordinates, and differ only in their measurements.
    if has_same_edges and correlations.min() < _UNRELATED:
        return False
    return True if (correlations >= _UNCHANGED).mean() >= 0.5 else None
