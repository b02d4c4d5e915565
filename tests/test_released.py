"""What versions 0.1.0 and 0.2.0 stored, in formats 1 and 2, still opens, predicts the same and resumes."""

import json
import shutil
import zlib

import numpy as np
import pandas as pd
import pytest

import fastfagcn as ff
from fastfagcn.data import DataError, Dataset, DataWarning, load_dataset
from fastfagcn.training import request
from fastfagcn.training.results import Progress
from tests.training.test_run_folder import contents

EPOCHS = 15
RUNS = [
    *(f"format-1/{name}" for name in ("fagcn", "sata", "sampled")),
    *(f"format-2/{name}" for name in ("auto", "residual", "gat", "sampled", "sata")),
]
FIELDS = ["fastfagcn_version", "settings", "metric", "name", "checksum", "ids_checksum", "num_nodes"]
FIELDS += ["class_names", "feature_names", "scaling"]


@pytest.fixture
def released(data_dir, tmp_path):
    """A copy, since resuming writes."""
    original = data_dir.parent / "released"
    if not original.is_dir():
        pytest.skip(f"no released run folders in {original}; they lie beside FASTFAGCN_DATA")
    copy = shutil.copytree(original, tmp_path / "released")
    for path in [copy, *copy.rglob("*")]:
        path.chmod(0o700)  # The originals may be read-only.
    return copy


def tables_in(folder):
    return {"data": folder / "edges.csv", "nodes": folder / "nodes.csv"}


def assert_stored_predictions(table, path):
    # The files hold six digits.
    stored = pd.read_csv(path)
    pd.testing.assert_frame_equal(table.astype(stored.dtypes), stored, rtol=0, atol=2e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", RUNS)
def test_a_run_predicts_the_same_before_and_after_it_is_rewritten(released, name):
    folder = released / name
    options = {**tables_in(folder.parent), "device": "cpu"}
    stored, before = json.loads((folder / "results.json").read_text()), contents(folder)
    table = ff.predict(folder, **options)
    assert_stored_predictions(table, released / f"{name}-predictions.csv")
    assert len(ff.explain(folder, **options).history) == EPOCHS and contents(folder) == before

    (run,) = ff.train(out=folder, resume=True, **options).as_dict()["runs"]
    assert run == pytest.approx(stored["runs"][0])
    assert json.loads((folder / "run.json").read_text())["format_version"] == 3
    pd.testing.assert_frame_equal(ff.predict(folder, **options)[table.columns], table, check_exact=True)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_from_its_checkpoint(released, name, monkeypatch):
    class Epochs(Progress, list):
        def advanced(self, index, run):
            self.append(len(run.history))

    folder, trained = released / name, Epochs()
    stored = pd.read_csv(folder / "run-0" / "history.csv", index_col="epoch")
    options = {**tables_in(folder.parent), "device": "cpu"}
    result = ff.train(out=folder, resume=True, epochs=EPOCHS + 3, progress=trained, **options)
    assert trained == [EPOCHS + 1, EPOCHS + 2, EPOCHS + 3]
    history = result.runs[0].history
    np.testing.assert_allclose(history[:EPOCHS], stored, rtol=1e-12)
    # The new epochs match an unbroken run's only if Adam's state was restored too. That run needs the old
    # one's scaling and weights, which today's defaults might choose otherwise.
    manifest = ff.load_run(folder).manifest
    monkeypatch.setattr(request, "fit_scaling", lambda *_: manifest.scaling)
    monkeypatch.setattr(request, "choose_weighting", lambda *_: manifest.weighting)
    unbroken = ff.train(**options, **result.settings.as_dict())
    np.testing.assert_allclose(history, unbroken.runs[0].history, rtol=1e-4)


@pytest.mark.parametrize("name", ["format-1/fagcn", "format-2/auto"])
def test_the_prepared_data_set_opens_whole(released, name):
    folder = (released / name).parent
    prepared, source = (
        load_dataset(folder / "prepared"),
        load_dataset(folder / "edges.csv", nodes=folder / "nodes.csv"),
    )
    for field in ("edge_index", "edge_weight", "x", "y", "ids", "class_names", "feature_names"):
        np.testing.assert_array_equal(getattr(prepared, field), getattr(source, field), err_msg=field)
    table = ff.predict(released / name, folder / "prepared", device="cpu")
    assert_stored_predictions(table, released / f"{name}-predictions.csv")


def test_an_old_run_takes_an_updated_graph_on_request_and_recognises_it_once_resumed(released):
    folder, tables = released / "format-2/residual", tables_in(released / "format-2")
    pd.read_csv(tables["data"])[1:].to_csv(released / "later.csv", index=False)
    later = {**tables, "data": released / "later.csv"}
    with pytest.warns(DataWarning, match="--same-graph"):
        assert "split" not in ff.predict(folder, **later)
    with pytest.warns(DataWarning):
        assert ff.explain(folder, **later).confusion is None, "it would count training nodes"
    insisted = ff.predict(folder, **later, same_graph=True)
    ff.train(out=folder, resume=True, **tables)
    assert "split" in insisted and ff.predict(folder, **later).equals(insisted)


def test_an_old_choice_that_was_reopened_stands_with_its_models(released):
    folder, tables = released / "format-2/auto", tables_in(released / "format-2")
    values = json.loads((folder / "run.json").read_text())
    values["choice"]["is_made"] = False
    (folder / "run.json").write_text(json.dumps(values))
    table = ff.predict(folder, **tables, device="cpu")
    assert_stored_predictions(table, released / "format-2/auto-predictions.csv")


@pytest.mark.parametrize("header", ["a,b,weight,note", "edge,a,b,c"])
def test_a_run_of_format_1_opens_tables_that_would_be_questioned_today(tmp_path, monkeypatch, header):
    """Today's rules would ask for the id and the ends, and find fault with weights, labels and columns."""
    monkeypatch.chdir(tmp_path)
    count, labels = 25, ["2.5"] * 5 + ["0", "1"] * 10
    y, classes = np.array([2] * 5 + [0, 1] * 10), ["0", "1", "2.5"]
    edge_index = np.int32([range(count), np.roll(range(count), 1)])
    x = np.float32([range(100, 100 + count), y]).T.copy()
    rows = [f"{k},{label},{100 + k},{y[k]}" for k, label in enumerate(labels)]
    (tmp_path / "nodes.csv").write_text("\n".join([",label,user_id,copy", *rows]))
    line = "7,{},{},0" if header.startswith("edge") else "{},{},-1,0"
    (tmp_path / "edges.csv").write_text("\n".join([header, *(line.format(*ends) for ends in edge_index.T)]))

    # The folder as the release wrote it: from exactly these arrays, and with its fields.
    dataset = Dataset("edges", edge_index, count, x, y, None, classes, ["user_id", "copy"])
    folder = ff.train(dataset, out_under="runs", model="fagcn", epochs=2, device="cpu").folder
    expected, path = ff.predict(folder, dataset, device="cpu").filter(like="p_"), folder / "run.json"
    manifest = json.loads(path.read_text())
    assert manifest["checksum"] == zlib.crc32(edge_index.tobytes() + x.tobytes() + y.tobytes())
    source = {"kind": "file", "data": "edges.csv", "nodes": "nodes.csv", "label": None}
    path.write_text(
        json.dumps(
            {key: manifest[key] for key in FIELDS}
            | {"format_version": 1, "num_features": 2, "source": source}
        )
    )

    tables = {"data": "edges.csv", "nodes": "nodes.csv"}
    with pytest.raises(DataError):
        ff.info(**tables)
    pd.testing.assert_frame_equal(ff.predict(folder, device="cpu").filter(like="p_"), expected)
    # Resuming rewrites the folder in today's format, which must still open the same tables.
    for epochs, data in enumerate([tables, {}, tables], 3):
        result = ff.train(
            **data,
            out=None if data else folder,
            out_under="runs",
            resume=True,
            model="fagcn",
            epochs=epochs,
            device="cpu",
        )
        assert (result.folder, result.runs[0].epochs) == (folder, epochs)
    assert json.loads(path.read_text())["format_version"] == 3


def test_a_run_of_format_1_fills_a_gap_with_its_stored_mean(released):
    tables = tables_in(released / "format-1")
    nodes = pd.read_csv(tables["nodes"])
    nodes.assign(f0=nodes["f0"].mask(nodes.index == 0)).to_csv(tables["nodes"], index=False)
    with pytest.warns(DataWarning, match=r"'f0': had no gaps in training; .* 3\.43494, fills 1"):
        ff.predict(released / "format-1/fagcn", **tables, device="cpu")
