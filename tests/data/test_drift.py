"""New data that is unlike the training data gets a warning, and more of the same does not."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from fastfagcn.data import Dataset, DataWarning
from fastfagcn.data.drift import Profile
from fastfagcn.data.encoder import Encoder

pytestmark = pytest.mark.filterwarnings("error::fastfagcn.data.DataWarning")


def month(seed, count=400):
    rng = np.random.default_rng(seed)
    columns = {
        "score": np.where(np.arange(count) == 3, np.nan, rng.normal(size=count)),
        "amount": rng.lognormal(0, 2, count),
        "visits": rng.poisson(0.5, count),
        "plan": rng.permutation(np.resize(["free", "free", "pro", "team"], count)),
    }
    edges = pd.DataFrame(rng.integers(count, size=(3 * count, 2)), columns=["source", "target"])
    return edges, pd.DataFrame(columns)


@pytest.fixture
def compare(load):
    def run(old, new):
        trained = load(old[0].to_csv(index=False), old[1].to_csv(index_label="id"))
        profile = Profile.from_json(json.loads(json.dumps(Profile.of(trained).to_json())))
        tables = new[0].to_csv(index=False), new[1].to_csv(index_label="id")
        profile.warn_of_drift(load(*tables, encoder=Encoder.of(trained)))

    return run


@settings(max_examples=40)
@given(st.integers(1, 9999), st.sampled_from([20, 400, 3000]), st.sampled_from([5, 40, 3000]))
def test_a_fresh_sample_gets_no_warning(compare, seed, old_count, new_count):
    compare(month(seed, old_count), month(seed + 10_000, new_count))


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("score", lambda cells: np.nan, "is empty for 100% of the nodes, and was for 0%"),
        ("score", lambda cells: cells.mask(cells.index % 3 == 0), "is empty for 3"),
        ("score", lambda cells: 0, "is (above|below)"),
        ("score", lambda cells: 10 * cells, "is (above|below)"),
        ("score", lambda cells: cells + 2, "is above"),
        ("amount", lambda cells: cells / 10, "is below"),
        ("visits", lambda cells: 0, "is below 1 for 100%"),
        ("plan", lambda cells: "pro", "is 'free' for 0% of the nodes, and was for 50%"),
    ],
)
def test_a_changed_column_is_named(compare, name, change, message):
    edges, nodes = month(1)
    with pytest.warns(DataWarning, match=f"unlike the training data: '{name}' {message}"):
        compare(month(0), (edges, nodes.assign(**{name: change(nodes[name])})))


def test_the_edges_of_each_node(compare):
    edges, nodes = month(1)
    compare(month(0), (edges[:-50], nodes))
    for new in (edges[:0], edges[::4], pd.concat([edges] * 3)):
        with pytest.warns(DataWarning, match="'number of edges' is"):
            compare(month(0), (new, nodes))


def test_a_bag_of_words_has_a_small_profile():
    def words(seed, count):
        rng = np.random.default_rng(seed)
        places = rng.integers(2000, size=count), rng.integers(100_000, size=count)
        x = sparse.csr_array((np.ones(count, np.float32), places), shape=(2000, 100_000))
        return Dataset("words", np.int32([[0], [1]]), 2000, x)

    profile = Profile.of(words(0, 40_000))
    assert len(json.dumps(profile.to_json())) < 1000
    profile.warn_of_drift(words(1, 40_000))
    with pytest.warns(DataWarning, match="features that are not 0' is below"):
        profile.warn_of_drift(words(1, 4000))


def test_features_larger_than_memory_are_sampled():
    x = np.broadcast_to(np.arange(1000, dtype=np.float32), (2_000_000, 1000))
    profile = Profile.of(Dataset("large", np.int32([[0], [1]]), len(x), x))
    assert profile.nodes < 10_000 and set(profile.summaries["feature 7"].quantiles) == {7}


def test_a_profile_from_ranges():
    x = np.random.default_rng(0).random((800, 2), np.float32)
    dataset = Dataset("new", np.int32([[0], [1]]), 400, x[:400])
    profile = Profile.from_ranges(
        Encoder.of(dataset), [[f.min(), np.median(f), f.max(), 1] for f in x[400:].T]
    )
    profile.warn_of_drift(dataset)
    for factor in (0.1, 10):
        changed = replace(dataset, x=dataset.x * np.float32([1, factor]))
        Profile.from_ranges(Encoder.of(dataset), []).warn_of_drift(changed)
        with pytest.warns(DataWarning, match="data: 'feature 1' is"):
            profile.warn_of_drift(changed)


@pytest.mark.parametrize("summaries", [3, {"a": [1]}, {"a": [["x"], {}]}, {"a": [[], {"empty": None}]}])
def test_damaged_json(summaries):
    with pytest.raises((ValueError, TypeError)):
        Profile.from_json({"nodes": 5, "summaries": summaries})
