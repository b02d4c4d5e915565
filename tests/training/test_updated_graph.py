"""An update of the training graph keeps its nodes' labels and split, and an unrelated graph gets neither."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastfagcn as ff
from fastfagcn.cli import main
from fastfagcn.data import DataError, Dataset, DataWarning, save_dataset
from fastfagcn.training.runs.known_graph import Sketch, places_in_training

NODES = 600


def graph(seed, features=3, nodes=NODES):
    """The class can be told from the neighbours' labels, and hardly from the features."""
    random, y = np.random.default_rng(seed), np.arange(nodes) % 5
    sources = random.integers(nodes, size=6 * nodes)
    alike = random.integers(nodes // 5, size=len(sources)) * 5 + y[sources]
    targets = np.where(random.random(len(sources)) < 0.8, alike, random.integers(nodes, size=len(sources)))
    x = random.normal(size=(nodes, features)).astype("f") if features else None
    return Dataset("graph", np.int32([sources, targets]), nodes, x, y)


def updated(data, seed, nodes_out=0.0, edges_out=0.0, nodes_in=0.0, edges_in=0.0):
    """Each argument is a share of the graph. The nodes are shuffled, and new ones have other kinds of ids."""
    random = np.random.default_rng(seed)
    kept = random.permutation(data.num_nodes)[: round(data.num_nodes * (1 - nodes_out))]
    count = len(kept) + round(nodes_in * data.num_nodes)
    edges = pd.Index(kept).get_indexer(data.edge_index.ravel()).reshape(2, -1)
    edges = edges[:, (edges >= 0).all(0) & (random.random(data.num_edges) >= edges_out)]
    edges = np.hstack([edges, random.integers(count, size=(2, round(edges_in * edges.shape[1])))])
    rows = np.r_[kept, random.integers(data.num_nodes, size=count - len(kept))]
    ids = np.array([*map(str, kept), *(f"new{k}" for k in range(count - len(kept)))], object)
    return Dataset(
        "later", np.int32(edges), count, None if data.x is None else data.x[rows], data.y[rows], ids
    )


def verdict(old, new):
    return Sketch.of(old).recognises(new, places_in_training(new, old.ids, old.num_nodes))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return ff.train(
        graph(0), model="residual", layers=2, epochs=40, out=tmp_path_factory.mktemp("run")
    ).folder


@given(
    st.integers(0, 99), st.sampled_from([0, 1, 40]), st.tuples(st.floats(0, 0.7), *[st.floats(0, 0.2)] * 3)
)
@settings(max_examples=40)
def test_an_update_is_recognised_and_an_unrelated_graph_with_the_same_ids_is_not(seed, features, shares):
    data = graph(seed, features)
    assert verdict(data, updated(data, seed, *shares)) is True
    unrelated = verdict(data, updated(graph(seed + 1, features), seed, *shares))
    # Where few nodes are left to compare, chance can leave a doubt, but never give the labels away.
    assert unrelated is False or (unrelated is None and shares[0] > 0.5)


def test_with_most_edges_gone_only_the_features_can_tell():
    for features, expected in ((3, True), (0, None)):
        assert verdict(graph(0, features), updated(graph(0, features), 0, edges_out=0.7)) is expected


def test_features_that_have_moved_a_little_or_in_one_column_leave_it_the_same_graph():
    data, other = graph(0), graph(1)
    for x in (2 * data.x + other.x, np.where(np.arange(NODES)[:, None] % 7, data.x, other.x), 0 * data.x):
        assert verdict(data, replace(data, x=x)) is True
    one_column = replace(data, x=np.c_[data.x[:, :2], other.x[:, 0]])
    assert verdict(data, updated(one_column, 0, edges_out=0.05)) is True
    # With the very same edges it may be another grid, of which the first two columns are the coordinates.
    assert verdict(data, one_column) is None


def test_a_small_graph_that_reuses_the_first_ids_of_a_large_one_is_another():
    assert verdict(graph(0, nodes=100_000), graph(1, nodes=10)) is False


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "change", [{"edges_out": 0.01}, {"nodes_out": 0.1}, {"nodes_in": 0.1, "edges_in": 0.1}]
)
def test_an_updated_graph_keeps_its_labels_and_its_split(folder, change):
    data, later = graph(0), updated(graph(0), 0, **change)
    before = ff.predict(folder, data).astype({"id": str}).set_index("id")
    after = ff.predict(folder, replace(later, y=None)).set_index("id")
    assert after["split"].equals(before["split"].reindex(after.index))
    is_right = after["prediction"].astype(int) == later.y
    assert is_right[after["split"] == "test"].mean() > 0.85
    is_held_out = (after["split"] == "test") | after.index.str.startswith("new")
    confusion = ff.explain(folder, later).confusion.to_numpy()
    assert (confusion.sum(), confusion.trace()) == (is_held_out.sum(), is_right[is_held_out].sum())


def test_an_unrelated_graph_gets_neither_labels_nor_split(folder):
    with pytest.warns(DataWarning, match="not the training graph"):
        table = ff.predict(folder, graph(1))
    assert "split" not in table and (table["prediction"].astype(int) == graph(1).y).mean() < 0.4


@pytest.mark.parametrize("field", ["x", "edge_index"])
def test_in_doubt_the_user_is_asked(folder, field, tmp_path, capsys):
    doubtful = replace(graph(0), **{field: getattr(graph(1), field)})
    for call in (ff.predict, ff.explain):
        with pytest.raises(DataError, match="--same-graph, or with --no-same-graph"):
            call(folder, doubtful)
    save_dataset(doubtful, tmp_path / "data")
    for option in ("--same-graph", "--no-same-graph"):
        assert (
            main(["predict", str(folder), str(tmp_path / "data"), option, "--out", str(tmp_path / "p.csv")])
            == 0
        )
        assert ("split" in pd.read_csv(tmp_path / "p.csv")) == (option == "--same-graph")
        assert ("not the training graph" in capsys.readouterr().err) == (option == "--no-same-graph")


def test_a_model_without_edge_weights_is_scored_on_the_data_that_it_is_given(tmp_path):
    ff.train(graph(0), model="gcn", epochs=2, out=tmp_path)
    assert [ff.explain(tmp_path, data).confusion.to_numpy().sum() for data in (None, graph(0), graph(1))] == [
        NODES // 5,
        NODES // 5,
        NODES,
    ]
