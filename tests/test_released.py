"""What version 0.1.0 stored, in format 1, still opens, predicts the same and resumes."""

import json
import shutil
import zlib

import numpy as np
import pandas as pd
import pytest

import fastfagcn as ff
from fastfagcn.data import DataError, Dataset, DataWarning, load_dataset
from fastfagcn.training.results import Progress

RUNS, EPOCHS = ["fagcn", "sata", "sampled"], 15
FIELDS = ["fastfagcn_version", "settings", "metric", "name", "checksum", "ids_checksum", "num_nodes"]
FIELDS += ["num_features", "class_names", "feature_names", "scaling"]


@pytest.fixture
def released(data_dir, tmp_path):
    """A copy, since resuming writes."""
    original = data_dir.parent / "released" / "format-1"
    if not original.is_dir():
        pytest.skip(f"no released run folders in {original}; they lie beside FASTFAGCN_DATA")
    copy = shutil.copytree(original, tmp_path / "format-1")
    for path in [copy, *copy.rglob("*")]:
        path.chmod(0o700)  # The originals may be read-only.
    return copy


@pytest.fixture
def tables(released):
    return {"data": released / "edges.csv", "nodes": released / "nodes.csv"}


def assert_stored_predictions(table, path):
    # The files hold six digits.
    pd.testing.assert_frame_equal(table, pd.read_csv(path), check_dtype=False, rtol=0, atol=2e-6)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_predicts_the_same(released, tables, name):
    table = ff.predict(released / name, **tables, device="cpu")
    assert_stored_predictions(table, released / f"{name}-predictions.csv")


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_from_its_checkpoint(released, tables, name):
    class Epochs(Progress, list):
        def advanced(self, index, run):
            self.append(len(run.history))

    stored, trained = pd.read_csv(released / name / "run-0" / "history.csv", index_col="epoch"), Epochs()
    options = {**tables, "device": "cpu"}
    result = ff.train(out=released / name, resume=True, epochs=EPOCHS + 3, progress=trained, **options)
    assert trained == [EPOCHS + 1, EPOCHS + 2, EPOCHS + 3]
    history = result.runs[0].history
    np.testing.assert_allclose(history[:EPOCHS], stored, rtol=1e-12)
    # The new epochs match an unbroken run's only if Adam's state was restored too.
    unbroken = ff.train(**options, **result.settings.as_dict())
    np.testing.assert_allclose(history, unbroken.runs[0].history, rtol=1e-4)


def test_the_prepared_data_set_opens_whole(released, tables):
    prepared, source = (
        load_dataset(released / "prepared"),
        load_dataset(tables["data"], nodes=tables["nodes"]),
    )
    for field in ("edge_index", "x", "y", "ids", "class_names", "feature_names"):
        np.testing.assert_array_equal(getattr(prepared, field), getattr(source, field), err_msg=field)
    table = ff.predict(released / "fagcn", released / "prepared", device="cpu")
    assert_stored_predictions(table, released / "fagcn-predictions.csv")


@pytest.mark.parametrize(
    "header, first_label, last_row",
    [("a,b,weight,note", "\\N", "Total,\\N,9,9"), ("a,b,c,d", "2.5", "Sum,2.5,9,9")],
)
def test_a_run_of_format_1_reads_its_tables_by_the_old_rules(
    tmp_path, monkeypatch, header, first_label, last_row
):
    """Today's rules would ask for the id and the ends, and find fault with weights, labels and columns."""
    monkeypatch.chdir(tmp_path)
    count, labels = 25, [first_label] * 5 + ["0", "1"] * 10
    y, classes = np.array([2] * 5 + [0, 1] * 10 + [2]), ["0", "1", first_label]
    edge_index = np.int32([range(count), np.roll(range(count), 1)])
    x = np.float32([*zip(range(100, 100 + count), y, strict=False), (9, 9)])
    rows = [f"{k},{label},{100 + k},{y[k]}" for k, label in enumerate(labels)]
    (tmp_path / "nodes.csv").write_text("\n".join([",label,user_id,copy", *rows, last_row]))
    (tmp_path / "edges.csv").write_text("\n".join([header, *(f"{a},{b},-1,0" for a, b in edge_index.T)]))

    # The folder as the release wrote it: from exactly these arrays, and with its fields.
    ids = np.array([*map(str, range(count)), last_row.split(",")[0]], object)
    dataset = Dataset("edges", edge_index, count + 1, x, y, ids, classes, ["user_id", "copy"])
    folder = ff.train(dataset, out_under="runs", model="fagcn", epochs=2, device="cpu").folder
    expected, path = ff.predict(folder, dataset, device="cpu").filter(like="p_"), folder / "run.json"
    manifest = json.loads(path.read_text())
    assert manifest["checksum"] == zlib.crc32(edge_index.tobytes() + x.tobytes() + y.tobytes())
    source = {"kind": "file", "data": "edges.csv", "nodes": "nodes.csv", "label": None}
    path.write_text(
        json.dumps({key: manifest[key] for key in FIELDS} | {"format_version": 1, "source": source})
    )

    tables = {"data": "edges.csv", "nodes": "nodes.csv"}
    with pytest.raises(DataError):
        ff.info(**tables)
    for data in ({}, tables):
        pd.testing.assert_frame_equal(ff.predict(folder, **data, device="cpu").filter(like="p_"), expected)
    # Resuming rewrites the folder in today's format, which must keep the old rules.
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
    assert json.loads(path.read_text())["format_version"] == 2


def test_a_run_of_format_1_fills_a_gap_with_its_stored_mean(released, tables):
    nodes = pd.read_csv(tables["nodes"])
    nodes.assign(f0=nodes["f0"].mask(nodes.index == 0)).to_csv(tables["nodes"], index=False)
    with pytest.warns(DataWarning, match=r"'f0': had no gaps in training; .* 3\.43494, fills 1"):
        ff.predict(released / "fagcn", **tables, device="cpu")
