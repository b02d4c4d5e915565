"""How training reads the edges: whether they have a direction, and what each one weighs."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from fastfagcn.data import Dataset
from fastfagcn.data.arrays import row_blocks
from fastfagcn.data.edges import edge_keys
from fastfagcn.data.errors import warn
from fastfagcn.data.options import TableOptions
from fastfagcn.training.memory import can_sort_edges, has_room
from fastfagcn.training.settings import Settings

# Where the weights come from, and how `train` says so.
WEIGHTINGS = {
    "none": "and each pair of nodes counts once",
    "repeats": "and repeated edges add up",
    "given": "with their weights",
}
# The edges follow an order of the nodes if this share of them runs along it.
_ONE_WAY_SHARE, _SAMPLED_EDGES = 0.95, 100_000


def choose_weighting(dataset: Dataset, tables: TableOptions, settings: Settings, device: torch.device) -> str:
    """An edge that is listed twice weighs 2, unless the user wants no weights or they would not fit."""
    if dataset.edge_weight is not None:
        return "given"
    if tables.weight == "none" or not can_sort_edges(dataset):
        return "none"
    sources, targets = dataset.edge_index
    is_link = sources != targets
    keys = edge_keys(sources[is_link], targets[is_link], dataset.num_nodes)
    has_repeats = (keys[1:] == keys[:-1]).any()
    return (
        "repeats"
        if has_repeats and has_room(with_weighting(dataset, "repeats"), settings, device)
        else "none"
    )


def with_weighting(dataset: Dataset, weighting: str) -> Dataset:
    """The data with weights if and only if the model trains with them. Models add up an edge's repeats."""
    weights = dataset.edge_weight
    if weighting == "none" and weights is not None:
        warn(f"{dataset.name}: the model was trained without edge weights, and does not use these")
    if weighting == "given" and weights is None:
        warn(f"{dataset.name}: the model was trained with edge weights, and all of these edges weigh 1")
    if weighting == "none":
        return replace(dataset, edge_weight=None)
    return replace(
        dataset, edge_weight=np.ones(dataset.num_edges, np.float32) if weights is None else weights
    )


def has_direction(dataset: Dataset) -> bool:
    """Whether some edge lacks its reverse, and the edges are not simply listed with the lesser node first.

    That is how an undirected graph is often saved. A model that heard such directions would learn each node's
    place in the list, which gives the label away if the list is sorted by it.
    """
    # The sums of the hashes are equal if every edge has its reverse, so nothing need be sorted.
    difference = 0
    for _, pairs in row_blocks(dataset.edge_index.T):
        for sign, (sources, targets) in ((1, pairs.T), (-1, pairs.T[::-1])):
            difference += sign * int(pd.util.hash_array(sources.astype(np.int64) << 32 | targets).sum())
    ends = dataset.edge_index[:, :: dataset.num_edges // _SAMPLED_EDGES + 1]
    orders = [ends := ends[:, ends[0] != ends[1]]]
    if dataset.ids is not None:
        orders += [ids := dataset.ids[ends], pd.to_numeric(ids.ravel(), errors="coerce").reshape(ids.shape)]
    one_way = max(np.count_nonzero(first < last) for keys in orders for first, last in (keys, keys[::-1]))
    return difference % 2**64 != 0 and one_way < _ONE_WAY_SHARE * ends.shape[1]


def describe_edges(settings: Settings, weighting: str) -> str:
    kind = settings.kind
    if (direction := kind.direction(settings)) is None:
        return f"the {settings.model} model reads no edges"
    if not kind.is_built_in:
        return f"the edges are read {direction}"
    if kind.ignores_weights and weighting != "none":
        lost = "edge weights" if weighting == "given" else "repeats of an edge"
        return (
            f"the edges are read {direction}; {settings.model} cannot use {lost}, and counts all edges alike"
        )
    return f"the edges are read {direction}, {WEIGHTINGS[weighting]}"
