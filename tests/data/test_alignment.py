from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from fastfagcn.data import DataError, Dataset
from fastfagcn.data.alignment import align_features
from tests.data.compare import dense

NEW = Dataset(
    "new", np.empty((2, 0), np.int32), 1, np.float32([[1, 2, 3, 4]]), feature_names=["Age", "b", "B", "extra"]
)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_by_name(layout):
    aligned = align_features(replace(NEW, x=layout(NEW.x)), ["B", "age", "b"])
    assert (aligned.feature_names, dense(aligned.x).tolist()) == (["B", "age", "b"], [[3, 1, 2]])


def test_one_column_does_not_serve_two_names():
    with pytest.raises(DataError, match="new: has no column 'age', 'height'; it has 'Age'"):
        align_features(NEW, ["Age", "age", "height"])


def test_by_position_without_names():
    assert align_features(NEW, None, 4) is NEW
    with pytest.raises(DataError, match="new: has 4 features, but 2 are needed"):
        align_features(replace(NEW, feature_names=None), ["a", "b"])
