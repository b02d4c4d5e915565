"""What version 0.1.0 stored, in format 1, still opens, predicts the same and resumes."""

import shutil

import numpy as np
import pandas as pd
import pytest

import fastfagcn as ff
from fastfagcn.data import load_dataset
from fastfagcn.training.results import Progress

RUNS, EPOCHS = ["fagcn", "sata", "sampled"], 15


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
