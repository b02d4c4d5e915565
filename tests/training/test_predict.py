from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import fastfagcn as ff
from fastfagcn.data import DataError
from fastfagcn.data.generate import heterophilous_dataset
from fastfagcn.data.splits import stratified_split
from fastfagcn.training.errors import RunFolderError


@pytest.fixture
def named(small):
    return replace(
        small,
        x=1000 * small.x + 5,
        ids=np.array([f"node {k}" for k in range(120)], dtype=object),
        class_names=["w", "x", "y", "z"],
        feature_names=[f"f{k}" for k in range(32)],
    )


@pytest.mark.parametrize("model", ["fagcn", "residual", "sata"])
def test_predictions_give_the_reported_test_score(named, tmp_path, device, model):
    result = ff.train(named, out=tmp_path, model=model, epochs=10, runs=2, device=device)
    tables = [ff.predict(tmp_path, named, run=run, device=device) for run in range(2)]
    for run, table in zip(result.runs, tables, strict=True):
        assert list(table) == ["id", "prediction", "p_w", "p_x", "p_y", "p_z", "split"]
        assert list(table["id"]) == list(named.ids)
        np.testing.assert_allclose(table.filter(like="p_").sum(axis=1), 1, rtol=1e-5)
        right = table["prediction"].to_numpy() == np.array(named.class_names)[named.y]
        for part, nodes in stratified_split(named.y, run.seed)._asdict().items():
            assert np.array_equal(np.flatnonzero(table["split"] == part), nodes)
        assert right[table["split"] == "test"].mean() == pytest.approx(run.test)
    best = np.argmax([run.val for run in result.runs])
    pd.testing.assert_frame_equal(ff.predict(tmp_path, named, device=device), tables[best])


def test_a_new_graph_is_matched_by_column_name_and_scaled_as_in_training(named, tmp_path):
    ff.train(named, model="fagcn", out=tmp_path, epochs=5)
    # Nodes without edges, whose huge values would change a scaling that was fitted again.
    x = np.pad(np.pad(named.x, ((0, 30), (0, 0)), constant_values=1e6)[:, ::-1], ((0, 0), (0, 1)))
    names = [*named.feature_names[::-1], "unused"]
    new = replace(named, num_nodes=150, x=x, feature_names=names, y=None, ids=None, class_names=[])
    old, table = ff.predict(tmp_path, named), ff.predict(tmp_path, new)
    assert list(table["id"]) == list(range(150))
    pd.testing.assert_frame_equal(table.iloc[:120, 1:], old.iloc[:, 1:-1], atol=1e-5)
    with pytest.raises(DataError, match="no column 'f31'"):
        ff.predict(tmp_path, replace(new, feature_names=["other", *names[1:]]))


def test_the_training_file_is_found_again_unless_it_has_changed(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = {"edge_index": small.edge_index, "num_nodes": 120, "y": small.y}
    np.savez("graph.npz", x=small.x, **arrays)
    ff.train("graph.npz", model="fagcn", out="run", epochs=2)
    monkeypatch.chdir("run")
    assert len(ff.predict(".")) == 120
    np.savez(tmp_path / "graph.npz", x=-small.x, **arrays)
    with pytest.raises(DataError, match=r"graph\.npz: has changed"):
        ff.predict(".")


def test_what_a_model_cannot_predict_is_refused(small, tmp_path):
    ff.train(small, out=tmp_path, model="sata", topology_start="table", epochs=1)
    with pytest.raises(RunFolderError, match="pass the data again"):
        ff.predict(tmp_path)
    with pytest.raises(RunFolderError, match="no run 1"):
        ff.predict(tmp_path, small, run=1)
    with pytest.raises(DataError, match="needs the 120 nodes"):
        ff.predict(tmp_path, heterophilous_dataset(50))
    with pytest.raises(DataError, match="has 3 features, but 32"):
        ff.predict(tmp_path, replace(small, x=small.x[:, :3]))
