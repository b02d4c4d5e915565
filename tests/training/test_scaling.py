import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import fastfagcn as ff
from fastfagcn.sampling.model_input import model_input
from fastfagcn.training.scaling import fit_scaling

CPU = torch.device("cpu")


def matrix(share, scale=1.0):
    rng = np.random.default_rng(0)
    x = (scale * rng.normal(2, 1, (200, 30)) * (rng.random((200, 30)) < share)).astype(np.float32)
    x[0], x[:, 0] = 0, 0
    return x


def dense(x):
    return x.toarray() if sparse.issparse(x) else x


@pytest.mark.parametrize("share", [0.03, 1])
@pytest.mark.parametrize("kind", ["rows", "columns"])
def test_scaling_depends_neither_on_the_storage_nor_on_which_rows_come_together(kind, share):
    x = matrix(share, 50)
    expected = fit_scaling(x, kind)(x)
    stored = sparse.csr_array(x)
    scaled = fit_scaling(stored, kind)(stored[5:9])
    assert scaled.dtype == expected.dtype == np.float32
    np.testing.assert_allclose(dense(scaled), expected[5:9], rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(x, matrix(share, 50))


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_a_constant_column_is_centred_but_not_stretched(store):
    x = np.full((1000, 41), [0, *np.linspace(1, 19.99, 40)], np.float32)
    x[::2, 0] = 100
    scaling = fit_scaling(store(x), "auto")
    assert scaling.factor == [1 / 50] + [1] * 40
    assert not scaling(x)[:, 1:].any()


def test_rows_get_an_absolute_sum_of_one_unless_they_are_empty():
    x = matrix(1)
    np.testing.assert_allclose(abs(fit_scaling(x, "rows")(x)).sum(1), [0] + [1] * 199, rtol=1e-5)


@pytest.mark.parametrize("size", [1e-6, 0.01, 5, 1e6])
def test_auto_standardises_columns_whatever_their_size(size):
    x = matrix(1, size)
    scaled = fit_scaling(x, "auto")(x)
    np.testing.assert_allclose(scaled.mean(0), 0, atol=1e-5)
    np.testing.assert_allclose(scaled.std(0), [0] + [1] * 29, rtol=1e-4)


def test_auto_leaves_flags_words_and_standard_columns_uncopied():
    for x in ((matrix(0.5) > 0).astype(np.float32), matrix(0.03, 0.02), matrix(1) - 2 * (matrix(1) != 0)):
        assert fit_scaling(x, "auto")(x) is x
    assert fit_scaling(None, "columns").kind == "none"


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_one_measurement_among_many_flags_is_standardised_alone(store):
    x = (matrix(0.03) > 0).astype(np.float32)
    x[:, 0] = np.linspace(0.015, 0.016, len(x))
    scaled = fit_scaling(store(x), "auto")(store(x))
    assert type(scaled) is type(store(x)) and scaled.dtype == np.float32
    np.testing.assert_array_equal(dense(scaled)[:, 1:], x[:, 1:])
    np.testing.assert_allclose([dense(scaled)[:, 0].mean(), dense(scaled)[:, 0].std()], [0, 1], atol=1e-4)


@pytest.mark.parametrize("size", [1e-5, 1000])
def test_sparse_features_stay_sparse(size):
    x = sparse.csr_array(matrix(0.03, size))
    scaled = fit_scaling(x, "auto")(x)
    assert scaled.nnz == x.nnz and 1 < scaled.max() < 10
    assert isinstance(model_input(scaled, CPU), ff.SparseFeatures)
    assert isinstance(model_input(scaled.toarray(), CPU), ff.SparseFeatures)


@given(st.sampled_from([0.05, 1]), st.floats(1e4, 1e30), st.sampled_from([-1, 1]), st.integers(1, 199))
@settings(max_examples=25)
def test_a_column_with_an_outlier_keeps_its_order_and_its_spread(share, size, sign, row):
    x = matrix(share)
    x[row, 5] = sign * size
    scaling, stored = fit_scaling(x, "auto"), sparse.csr_array(x)
    scaled = scaling(x)
    assert [curve.column for curve in scaling.curves] == [5] and x[row, 5] == np.float32(sign * size)
    assert (np.diff(scaled[np.argsort(x[:, 5]), 5]) >= 0).all() and abs(scaled[:, 5]).max() < 5
    assert np.delete(scaled[:, 5], row).std() > 0.1
    np.testing.assert_allclose(dense(fit_scaling(stored, "auto")(stored[3:9])), scaled[3:9], atol=1e-5)
    assert share == 1 or scaling(stored).nnz == stored.nnz


@pytest.mark.parametrize(
    "spoil",
    [
        lambda s: 2000 + s,
        lambda s: s / 200,
        lambda s: np.r_[300, s[1:] / 200],
        lambda s: np.where(np.arange(200) < 110, -99999, s),
    ],
)
@pytest.mark.parametrize("share", [0.03, 1])
def test_a_measurement_keeps_its_spread_whatever_stands_beside_it(spoil, share):
    x, signal = matrix(share), np.random.default_rng(1).normal(size=200)
    x[:, 0] = spoil(signal)
    scaled = dense(fit_scaling(x, "auto")(x))[110:, 0]
    assert scaled.std() > 0.4 and abs(scaled).max() < 5 and np.corrcoef(scaled, signal[110:])[0, 1] > 0.9


def test_an_outlier_that_the_sample_of_rows_misses_is_tamed_too():
    x = np.random.default_rng(0).normal(size=(100_000, 2)).astype(np.float32)
    x[1, 0] = 1e9
    scaled = fit_scaling(x, "auto")(x)
    assert abs(scaled).max() < 6 and np.corrcoef(x[2:, 0], scaled[2:, 0])[0, 1] > 0.99
    assert not fit_scaling(x, "columns").curves


def test_dense_features_are_shared_even_if_read_only():
    x = matrix(1)
    x.flags.writeable = False
    assert model_input(x, CPU).data_ptr() == x.ctypes.data
