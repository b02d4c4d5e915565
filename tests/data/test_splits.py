import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastfagcn.data.splits import stratified_split


@given(
    st.lists(st.integers(-1, 3), max_size=80),
    st.sampled_from([(0.6, 0.2, 0.2), (0.8, 0.2, 0), (0.1, 0.1, 0.8)]),
)
def test_each_class_is_divided_in_proportion(labels, fractions):
    y = np.array(labels, np.int64)
    split = stratified_split(y, 0, fractions)
    assert sorted(np.concatenate(split)) == np.flatnonzero(y >= 0).tolist()
    for label in set(labels) - {-1}:
        size, counts = labels.count(label), [np.count_nonzero(y[part] == label) for part in split]
        assert counts[0] and counts == pytest.approx(size * np.array(fractions), abs=2)
        assert size < 3 or list(map(bool, counts)) == list(map(bool, fractions))


def test_the_seed_decides():
    first, again, other = (stratified_split(np.arange(100) % 2, seed).test.tolist() for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("fractions", [(0.5, 0.5), (60, 20, 20), (1.2, -0.1, -0.1), (0, 0.5, 0.5)])
def test_bad_fractions(fractions):
    with pytest.raises(ValueError, match="fractions"):
        stratified_split(np.zeros(5, int), 0, fractions)
