"""Small operations on `(2, E)` edge arrays."""

import numpy as np


def edge_keys(sources: np.ndarray, targets: np.ndarray, num_nodes: int) -> np.ndarray:
    """One int64 for each edge, sorted, and equal only for equal edges."""
    keys = np.multiply(sources, num_nodes, dtype=np.int64)
    keys += targets
    keys.sort()
    return keys


def both_directions(edge_index: np.ndarray, num_nodes: int) -> np.ndarray:
    """Each edge and its reverse exactly once, as int32, sorted by source and then target."""
    keys = edge_keys(edge_index.ravel(), edge_index[::-1].ravel(), num_nodes)
    keys = keys[np.diff(keys, prepend=-1) > 0]
    return np.array(np.divmod(keys, num_nodes), dtype=np.int32)
