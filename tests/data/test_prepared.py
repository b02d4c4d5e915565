import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from fastfagcn.data import DataError, Dataset, arrays, load_dataset, save_dataset
from fastfagcn.data.generate import heterophilous_dataset
from fastfagcn.data.splits import stratified_split
from tests.data.compare import assert_same_dataset


@pytest.fixture
def dataset():
    plain = heterophilous_dataset(40)
    return replace(
        plain,
        x=sparse.csr_array(np.maximum(plain.x, 0)),
        ids=np.array([f"nœud {k}" for k in range(40)], dtype=object),
        class_names=list("abcd"),
        feature_names=[f"f{k}" for k in range(32)],
        splits=[stratified_split(plain.y, seed) for seed in range(2)],
    )


@pytest.mark.parametrize("kind", ["sparse", "dense", "empty"])
def test_round_trip(dataset, tmp_path, kind):
    if kind == "dense":
        dataset.x = np.asfortranarray(dataset.x.toarray())
    if kind == "empty":
        dataset = Dataset("empty", np.empty((2, 0), np.int32), 3)
    save_dataset(dataset, tmp_path / "new" / "graph")
    found = load_dataset(tmp_path / "new" / "graph")
    assert_same_dataset(found, dataset)
    assert (found.name, found.feature_names) == (dataset.name, dataset.feature_names)
    mapped = [found.x.data, found.x.indices] if kind == "sparse" else [found.x] * (kind == "dense")
    assert not any(array.flags.writeable for array in [found.edge_index, *mapped])


def test_features_never_enter_memory_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_BLOCK_VALUES", 1 << 14)
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float64, (4000, 500))
    x[-1, -1] = 5
    tracemalloc.start()
    try:
        save_dataset(Dataset("wide", np.array([[0], [1]]), len(x), x), tmp_path / "graph")
        found = load_dataset(tmp_path / "graph")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert isinstance(found.x, np.memmap) and found.x[-1, -1] == 5
    assert peak < found.x.nbytes / 8


def test_nothing_is_overwritten_or_left_half_done(dataset, tmp_path):
    for change in ({"x": np.full((40, 32), np.nan)}, {"x": np.ones((39, 32))}, {"class_names": ["a"]}):
        with pytest.raises(DataError):
            save_dataset(replace(dataset, **change), tmp_path / "graph")
    assert not list(tmp_path.iterdir())
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(DataError, match="already exists"):
        save_dataset(dataset, tmp_path)


def test_each_file_is_checked(dataset, tmp_path):
    save_dataset(dataset, tmp_path)
    for path in list(tmp_path.iterdir()):
        whole = path.read_bytes()
        path.write_bytes(whole[:-5])
        with pytest.raises(DataError, match=path.name):
            load_dataset(tmp_path)
        if path.suffix == ".npy" and path.name != "x_data.npy":
            path.write_bytes(whole[:-4] + b"\x7f" * 4)
            with pytest.raises(DataError, match=f"{path.stem}.* outside"):
                load_dataset(tmp_path)
        path.write_bytes(whole)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"version": 3}, "format version '3'"),
        ({"format": "other"}, "was not written by"),
        ({"num_nodes": "40"}, "num_nodes is missing or"),
        ({"num_edges": 1}, r"edge_index.npy: .* calls for int32 of shape \(2, 1\)"),
        ({"class_names": [1, 2]}, "class_names must be a list of strings"),
        ({"num_splits": 3}, "split2_train.npy: No such file"),
    ],
)
def test_faulty_manifest(dataset, tmp_path, change, message):
    save_dataset(dataset, tmp_path)
    path = tmp_path / "dataset.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **change}))
    with pytest.raises(DataError, match=message):
        load_dataset(tmp_path)
