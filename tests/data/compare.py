import numpy as np
from scipy import sparse


def dense(x):
    return x.toarray() if sparse.issparse(x) else x


def named_edges(dataset):
    ids = np.arange(dataset.num_nodes).astype(str) if dataset.ids is None else dataset.ids
    return [tuple(pair) for pair in ids[dataset.edge_index].T.tolist()]


def assert_same_dataset(found, expected):
    assert (found.num_nodes, found.class_names) == (expected.num_nodes, expected.class_names)
    for key in ("edge_index", "edge_weight", "x", "y", "ids"):
        values = (np.asarray(dense(getattr(dataset, key))) for dataset in (found, expected))
        np.testing.assert_array_equal(*values, key, strict=True)
    for ours, theirs in zip(found.splits, expected.splits, strict=True):
        assert [part.tolist() for part in ours] == [part.tolist() for part in theirs]
