"""Random splits for data that comes without any."""

import math

import numpy as np

from fastfagcn.data.dataset import Split


def stratified_split(
    y: np.ndarray, seed: int, fractions: tuple[float, float, float] = (0.6, 0.2, 0.2)
) -> Split:
    """Divide the labelled nodes of each class at random among training, validation and test.

    Every class has a training node, and one in each other part as far as its size allows.
    Nodes labelled -1 are in no part. The indices are sorted.

    >>> [len(part) for part in stratified_split(np.arange(20) % 2, seed=0)]
    [12, 4, 4]
    """
    y = np.asarray(y)
    if y.ndim != 1 or y.dtype.kind not in "iu":
        raise ValueError(f"y must be a vector of whole numbers, got {y.dtype} of shape {y.shape}")
    if len(fractions) != 3 or fractions[0] <= 0 or min(fractions) < 0 or not math.isclose(sum(fractions), 1):
        raise ValueError(f"fractions must be three shares that sum to 1, the first positive, got {fractions}")

    nodes = np.random.default_rng(seed).permutation(np.flatnonzero(y >= 0))
    nodes = nodes[np.argsort(y[nodes], kind="stable")]
    sizes = np.unique(y[nodes], return_counts=True)[1]
    val, test = (np.maximum(np.rint(sizes * share), share > 0).astype(np.int64) for share in fractions[1:])
    val = np.minimum(val, np.maximum(sizes - 1 - (test > 0), np.minimum(sizes - 1, 1)))
    test = np.minimum(test, sizes - 1 - val)
    counts = np.stack([sizes - val - test, val, test], axis=1)
    part_of = np.repeat(np.tile(np.arange(3), len(sizes)), counts.ravel())
    return Split(*(np.sort(nodes[part_of == part]) for part in range(3)))
