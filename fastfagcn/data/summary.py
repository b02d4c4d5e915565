"""Statistics of a data set."""

from typing import Any

import numpy as np

from fastfagcn.data.arrays import row_blocks
from fastfagcn.data.dataset import Dataset
from fastfagcn.data.edges import edge_keys
from fastfagcn.progress import stage


@stage("describing the graph")
def summarize(dataset: Dataset) -> dict[str, Any]:
    """Describe `dataset` in values that JSON can hold. The features are not read.

    Edges are directed and counted as stored. `homophily` is the share of edges between two labelled nodes
    whose ends have one class, or None if there is no such edge. `duplicates` counts edges that repeat an
    earlier one, and `isolated` the nodes without an edge to or from another node.

    >>> path = Dataset("path", np.array([[0, 1], [1, 2]]), 4, y=np.array([0, 0, 1, 1]))
    >>> [summarize(path)[key] for key in ("edges", "homophily", "isolated")]
    [2, 0.5, 1]
    """
    labels = np.empty(0, np.int64) if dataset.y is None else dataset.y[dataset.y >= 0]
    class_sizes = np.bincount(labels, minlength=dataset.num_classes).tolist()
    return {
        "name": dataset.name,
        "nodes": int(dataset.num_nodes),
        "edges": dataset.num_edges,
        "weighted": dataset.edge_weight is not None,
        "features": dataset.num_features,
        "sparse_features": dataset.x is not None and not isinstance(dataset.x, np.ndarray),
        "classes": dataset.num_classes,
        "class_sizes": dict(zip(dataset.class_names, class_sizes, strict=True)),
        "labelled": len(labels),
        "splits": len(dataset.splits),
        "homophily": _homophily(dataset),
        **_structure(dataset.edge_index, int(dataset.num_nodes)),
    }


def _homophily(dataset: Dataset) -> float | None:
    if dataset.y is None:
        return None
    alike = labelled = 0
    for _, pairs in row_blocks(dataset.edge_index.T):
        sources, targets = dataset.y[pairs.T]
        labelled += int(np.count_nonzero((sources >= 0) & (targets >= 0)))
        alike += int(np.count_nonzero((sources >= 0) & (sources == targets)))
    return alike / labelled if labelled else None


def _structure(edge_index: np.ndarray, num_nodes: int) -> dict[str, Any]:
    span = num_nodes
    if num_nodes > 4 * edge_index.size:
        # A tiny file can declare billions of isolated nodes, so keep degrees only for nodes with an edge.
        touched, renumbered = np.unique(edge_index, return_inverse=True)
        edge_index, span = renumbered.reshape(edge_index.shape), len(touched)
    sources, targets = edge_index
    loops = np.bincount(sources[sources == targets], minlength=span)
    in_degrees, out_degrees = np.bincount(targets, minlength=span), np.bincount(sources, minlength=span)
    keys = edge_keys(sources, targets, span)
    return {
        "degrees": {
            "mean": len(sources) / max(num_nodes, 1),
            "median_in": float(np.median(in_degrees)) if 0 < span == num_nodes else 0.0,
            "max_in": int(in_degrees.max(initial=0)),
            "max_out": int(out_degrees.max(initial=0)),
        },
        "symmetric": np.array_equal(keys, edge_keys(targets, sources, span)),
        "duplicates": int(np.count_nonzero(keys[1:] == keys[:-1])),
        "loops": int(loops.sum()),
        "isolated": num_nodes - int(np.count_nonzero(in_degrees + out_degrees > 2 * loops)),
    }
