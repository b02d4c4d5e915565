"""One encoder makes the features of the training table and of every later one."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from fastfagcn.data import DataError, Dataset, DataWarning, errors, load_dataset, save_dataset
from fastfagcn.data.encoder import Encoder
from tests.data.compare import dense

pytestmark = pytest.mark.filterwarnings("error::fastfagcn.data.DataWarning")
EDGES = "source,target\n0,1\n"


def people(seed=0, towns=3, count=120):
    rng = np.random.default_rng(seed)
    columns = {
        "id": range(count),
        "label": rng.choice(["a", "b"], count),
        "age": np.where(np.arange(count) % 9, rng.integers(0, 60, count), np.nan),
        "rate": rng.normal(size=count),
        "town": rng.choice([None, *(f"Town {k}" for k in range(towns))], count),
        "zone_id": rng.integers(3, size=count),
        "name": [f"name {k}" for k in range(count)],
        "v": [f"[{k % 2}, {k / 7}]" for k in range(count)],
    }
    return pd.DataFrame(columns)


@pytest.fixture
def read(load):
    return lambda frame, **options: load(EDGES, frame.to_csv(index=False), **options)


@settings(max_examples=30)
@given(st.integers(0, 999), st.sampled_from([2, 45]), st.permutations(list(people())))
def test_the_training_table_in_any_order_gives_the_features_of_training(read, seed, towns, columns):
    frame = people(seed, towns)
    trained = read(frame)
    encoder = Encoder.from_json(json.loads(json.dumps(Encoder.of(trained).to_json())))
    assert encoder == Encoder.of(trained) and encoder.sparse == (towns > 2) == sparse.issparse(trained.x)
    shuffled = frame.sample(frac=1, random_state=seed)[columns]
    found = read(shuffled, encoder=encoder)
    assert type(found.x) is type(trained.x) and Encoder.of(found) == encoder
    assert found.feature_names == trained.feature_names
    assert dense(found.x).tobytes() == dense(trained.x)[shuffled.index].tobytes()
    assert read(frame, encoder=replace(encoder, sparse=False)).x.tobytes() == dense(trained.x).tobytes()


@pytest.mark.parametrize("towns", [3, 45])
@pytest.mark.parametrize("route", ["table", "data set", "prepared"])
def test_new_rows_do_not_change_how_old_ones_are_encoded(read, tmp_path, route, towns):
    trained = read(frame := people(towns=towns))
    encoder = Encoder.of(trained)
    frame.loc[len(frame)] = [len(frame), "a", 99, np.nan, "A new one", 0, "x", "[0, 0]"]
    with pytest.warns(DataWarning) as caught:
        found = read(frame, encoder=encoder if route == "table" else None)
        if route == "prepared":
            save_dataset(found, found := tmp_path / "prepared")
        found = found if route == "table" else load_dataset(found, encoder=encoder)
    gap, category = (str(warning.message) for warning in caught)
    assert "'rate': had no gaps in training" in gap and "1 rows have a category" in category
    np.testing.assert_array_equal(dense(found.x)[:-1], dense(trained.x), strict=True)
    last = dict(zip(found.feature_names, dense(found.x)[-1], strict=True))
    assert last["rate"] == pytest.approx(frame["rate"].mean())
    assert not any(value for name, value in last.items() if name.startswith("town"))


def test_columns_and_classes_are_not_judged_again(read):
    frame = people(count=300)
    encoder = Encoder.of(read(frame))
    found = read(frame.assign(rate=range(300), label=np.arange(300) / 8), encoder=encoder)
    assert found.x[:, 2].tolist() == list(range(300)) and found.num_classes == 300


def test_the_options_of_training_serve_new_data(read):
    frame, options = people().assign(split="later", kind="k"), {"ignore": ["split", "rate"], "label": "kind"}
    trained = read(frame, **options, categorical=["age"])
    for new in (frame, frame.drop(columns=["split", "rate", "kind"])):
        found = read(new, **options, categorical=["age"], encoder=Encoder.of(trained))
        np.testing.assert_array_equal(dense(found.x), dense(trained.x))


def test_columns_that_are_absent_new_or_of_another_kind(read):
    encoder = Encoder.of(read(frame := people()))
    with pytest.raises(DataError, match="has no column 'town'"):
        read(frame.drop(columns="town"), encoder=encoder)
    with pytest.raises(DataError, match="'rate': held numbers in training, but holds text: 'high'"):
        read(frame.assign(rate="high"), encoder=encoder)
    with pytest.raises(DataError, match=r"'town': held categories in training; .* --categorical"):
        load_dataset(read(frame.assign(town=1)), encoder=encoder)
    with pytest.raises(DataError, match=r"has no features.* --nodes"):
        load_dataset(replace(read(frame), x=None), encoder=encoder)
    with pytest.warns(DataWarning, match="does not know, and does not use, 'extra'$"):
        read(frame.assign(extra=1), encoder=encoder)
    assert read(frame.assign(extra=1), encoder=encoder, ignore=["extra"]).num_features == encoder.num_features


def test_features_that_come_from_no_table(read):
    plain = Dataset("plain", np.int32([[0], [1]]), 3, np.float32([[1, 2], [3, 4], [9, 6]]))
    named, frame = replace(plain, feature_names=["a", "b"]), pd.DataFrame({"id": [0, 1], "b": [7, 8], "a": 5})
    assert read(frame, encoder=Encoder.of(plain)).x.tolist() == [[7, 5], [8, 5]]
    assert read(frame, encoder=Encoder.of(named)).x.tolist() == [[5, 7], [5, 8]]
    assert load_dataset(plain, encoder=Encoder.of(named)).feature_names == ["a", "b"]
    with pytest.warns(DataWarning, match="its usual value, 3, fills 2"):
        read(frame.assign(a=np.nan), encoder=Encoder.of(named))
    with pytest.raises(DataError, match="has 1 features, but 2 are needed"):
        read(frame[["id", "a"]], encoder=Encoder.of(plain))
    with pytest.warns(DataWarning, match="does not use, 'b', 'a'"):
        assert read(frame, encoder=Encoder.of(replace(plain, x=None))).x is None


def test_a_gap_needs_a_stored_value(read):
    encoder = Encoder.from_json(
        {"columns": [{"name": "a", "fill": None}], "num_features": 1, "sparse": False}
    )
    assert read(pd.DataFrame({"id": [0, 1], "a": [1, 2]}), encoder=encoder).x.tolist() == [[1], [2]]
    with pytest.raises(DataError, match="records no value"):
        read(pd.DataFrame({"id": [0, 1], "a": [1, None]}), encoder=encoder)


@pytest.mark.parametrize(
    "change",
    [
        {"num_features": 2},
        {"num_features": "1"},
        {"sparse": 1},
        {"columns": [{"name": 1}]},
        {"columns": 3},
        {"a": 1},
    ],
)
def test_damaged_json(change):
    with pytest.raises((ValueError, TypeError)):
        Encoder.from_json({"columns": [{"name": "a"}], "num_features": 1, "sparse": False} | change)


def test_categories_take_memory_for_their_cells_only(load, monkeypatch):
    cells = np.random.default_rng(0).integers(100, size=(5000, 40))
    text = pd.DataFrame(cells).map("c{}".format).add_prefix("k").to_csv(index_label="id")
    load(EDGES, text)
    tracemalloc.start()
    try:
        x = load(EDGES, text).x
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (x.shape, x.nnz, x.has_canonical_format) == ((5000, 4000), cells.size, True)
    assert peak < 4 * x.shape[0] * x.shape[1] / 3
    # Short cells take several times the size of their text.
    monkeypatch.setattr(errors, "host_memory", lambda: 4 * len(text))
    with pytest.raises(DataError, match=r"nodes\.csv: does not fit in memory"):
        load(EDGES, text)
