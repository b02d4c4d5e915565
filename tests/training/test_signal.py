"""Under default settings, neither an outlier nor the way that edges are read throws the signal away."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

import fastfagcn as ff
from fastfagcn.data import Dataset
from fastfagcn.training import memory
from fastfagcn.training.edges import has_direction
from tests.training.test_auto import Watcher

NODES = 400
QUICK = {"epochs": 60, "hidden": 16}


def with_noise(y, edge_index):
    noise = np.random.default_rng(1).normal(size=(NODES, 1)).astype("f")
    return Dataset("graph", np.int32(edge_index), NODES, noise, y)


def payments():
    """Everyone has as many partners, of either class. One class mostly pays them, and the other collects."""
    random, y = np.random.default_rng(0), np.arange(NODES) % 2
    pairs = random.integers(NODES, size=(2, 6 * NODES))
    return with_noise(y, np.where(y[pairs[0]] > y[pairs[1]], pairs[::-1], pairs))


def calls():
    """Everyone has as many contacts, of either class, but calls those of their own class five times."""
    random, y = np.random.default_rng(0), np.arange(NODES) % 2
    pairs = random.integers(NODES, size=(2, 5 * NODES))
    pairs = np.unique(np.hstack([pairs, pairs[::-1]]), axis=1)
    return with_noise(y, pairs.repeat(np.where(y[pairs[0]] == y[pairs[1]], 5, 1), axis=1))


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_one_outlier_does_not_flatten_a_column(store):
    random, y = np.random.default_rng(0), np.arange(NODES) % 2
    x = np.c_[100 + 60 * y + 20 * random.normal(size=NODES), random.normal(40, 10, NODES)].astype("f")
    x[7, 0] = 1e12
    data = Dataset("amounts", np.int32(random.integers(NODES, size=(2, NODES))), NODES, store(x), y)
    assert ff.train(data, progress=(seen := Watcher()), **QUICK).test_mean > 0.95
    assert "1 of them by rank" in seen.notes


@pytest.mark.parametrize("sampling", [{}, {"batch_size": 100, "fanout": (10, 10), "epochs": 15}])
def test_the_direction_is_heard_where_validation_prefers_it(tmp_path, device, sampling):
    data, seen = payments(), Watcher()
    result = ff.train(data, out=tmp_path, progress=seen, device=device, **{**QUICK, **sampling})
    assert result.choice.chosen == "directed-residual" and result.test_mean > 0.95
    assert "the edges are read in each direction apart" in seen.notes
    tables = (ff.predict(tmp_path, data, batch_size=size, device=device) for size in (None, 50))
    np.testing.assert_allclose(*(table.filter(like="p_") for table in tables), atol=1e-5)
    edges = ff.explain(tmp_path, data, device=device).edges
    listed = {(a, b) for a, b in data.edge_index.T.tolist() if a != b}
    for is_against, ends in ((False, ["source", "target"]), (True, ["target", "source"])):
        assert sorted(map(tuple, edges[edges["against"] == is_against][ends].to_numpy())) == sorted(listed)


@pytest.mark.parametrize("order", ["rows", "numbers", "texts"])
@pytest.mark.parametrize("step", [1, -1])
def test_edges_that_are_only_listed_with_the_lesser_node_first_have_no_direction(order, step):
    """In a table sorted by class, the two degrees would give the label away."""
    data, numbers = payments(), np.random.default_rng(0).permutation(NODES)
    data.ids = np.array([f"n{k}" if order == "texts" else str(k) for k in numbers], object)
    keys = {"rows": np.arange(NODES), "numbers": numbers, "texts": data.ids}[order][data.edge_index]
    listed = np.where(keys[0] < keys[1], data.edge_index, data.edge_index[::-1])[::step]
    assert has_direction(data) and not has_direction(replace(data, edge_index=listed))


def test_a_named_model_says_that_it_drops_the_direction():
    ff.train(payments(), model="residual", epochs=1, progress=(seen := Watcher()))
    assert "the edges are read as undirected (see --directed)" in seen.notes


def test_repeated_edges_count_as_their_summed_weight_would(tmp_path):
    data, seen = calls(), Watcher()
    result = ff.train(data, out=tmp_path, progress=seen, **QUICK)
    assert result.test_mean > 0.93 and "repeated edges add up" in seen.notes
    pairs, counts = np.unique(data.edge_index, axis=1, return_counts=True)
    summed = replace(data, edge_index=pairs, edge_weight=counts.astype("f"))
    assert ff.train(summed, **QUICK).runs == result.runs
    test = ff.predict(tmp_path, data).query("split == 'test'")
    assert (test["prediction"].astype(int) == data.y[test.index]).mean() > 0.85


def test_repeats_count_once_on_request_or_if_weights_would_not_fit(monkeypatch):
    data, options = calls(), {"model": "fagcn", "epochs": 2, "batch_size": 100}
    once = ff.train(replace(data, edge_index=np.unique(data.edge_index, axis=1)), **options).runs
    assert ff.train(data, weight="none", **options).runs == once != ff.train(data, **options).runs
    monkeypatch.setattr(memory, "host_memory", lambda: 100 * data.num_edges)
    assert ff.train(data, progress=(seen := Watcher()), **options).runs == once
    assert "each pair of nodes counts once" in seen.notes
