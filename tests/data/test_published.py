"""The formats in which graphs are published: .npz layouts, Matrix Market, Geom-GCN, MUSAE and PyG."""

import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from fastfagcn.data import DataError, load_dataset
from fastfagcn.data.summary import summarize
from tests.data.compare import assert_same_dataset, dense, named_edges

EDGES = np.array([[0, 1], [1, 2]])
CSR = {"x_data": [1.0, 2.0], "x_indices": [0, 1], "x_indptr": [0, 1, 1, 2], "x_shape": [3, 2]}
MATRIX = "%%MatrixMarket matrix coordinate real general\n% note\n3 3 3\n1 2 0.5\n3 1 2\n2 2 0\n"


def npz(**arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **{"edge_index": EDGES, "num_nodes": 3, **arrays})
    return buffer.getvalue()


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


@pytest.mark.parametrize(
    "name, counts",
    [
        ("raw/geom_gcn/texas", {"nodes": 183, "edges": 325, "features": 1703, "classes": 5, "loops": 16}),
        ("raw/yandex/chameleon_filtered.npz", {"nodes": 890, "edges": 2 * 8854, "splits": 10}),
        ("raw/gnn_benchmark/cora.npz", {"nodes": 2708, "edges": 5429, "features": 1433, "classes": 7}),
        ("raw/musae", {"nodes": 1912, "edges": 31299, "class_sizes": {"False": 1251, "True": 661}}),
        ("raw/snap/as20graph.txt", {"nodes": 6474, "edges": 26467, "loops": 1323}),
        ("raw/matrix_market/chesapeake.mtx", {"nodes": 39, "edges": 2 * 170, "symmetric": True}),
        ("citeseer.npz", {"edges": 9104, "isolated": 48, "homophily": pytest.approx(0.736, abs=5e-4)}),
        ("actor.npz", {"loops": 93, "symmetric": False, "homophily": pytest.approx(0.219, abs=5e-4)}),
    ],
)
def test_public_counts(data_dir, name, counts):
    summary = summarize(load_dataset(data_dir / name))
    assert {key: summary[key] for key in counts} == counts


@pytest.mark.parametrize(
    "raw, name", [("geom_gcn/texas", "texas"), ("yandex/chameleon_filtered.npz", "chameleon_filtered")]
)
def test_native_files_hold_the_converted_graphs(data_dir, raw, name):
    found, expected = load_dataset(data_dir / "raw" / raw), load_dataset(data_dir / f"{name}.npz")
    assert sorted(named_edges(found)) == sorted(named_edges(expected))
    found.edge_index, expected.splits = expected.edge_index, expected.splits[: len(found.splits)]
    assert_same_dataset(found, expected)


@pytest.fixture
def musae(tmp_path):
    (tmp_path / "XX_edges.csv").write_text("from,to\n0,1\n")
    (tmp_path / "XX_target.csv").write_text("id,mature,partner,new_id\n77,True,no,1\n77,False,yes,0\n")
    (tmp_path / "XX.json").write_text('{"1": [2, 0, 2], "0": [1]}')
    return tmp_path


def test_musae(musae):
    dataset = load_dataset(musae)
    assert (dataset.name, dataset.ids, dataset.y.tolist()) == ("XX", None, [0, 1])
    assert dense(dataset.x).tolist() == [[0, 1, 0], [1, 0, 1]]
    by_files = load_dataset(musae / "XX_edges.csv", nodes=musae / "XX.json", label="partner")
    assert (by_files.y.tolist(), by_files.num_features) == ([1, 0], 3)


@pytest.mark.parametrize(
    "text, message",
    [
        ('{"1": [2, ', "truncated.*line 1 column"),
        ('{"1": [2]}', "the features of node '0'"),
        ('{"0": [], "1": [-2]}', "the features of node '1'"),
        ('{"0": [], "1": [], "2": []}', "node '2' is not among"),
    ],
)
def test_faulty_musae(musae, text, message):
    (musae / "XX.json").write_text(text)
    with pytest.raises(DataError, match=f"XX.json: {message}"):
        load_dataset(musae)


def test_geom_gcn(tmp_path):
    def read(header, rows):
        (tmp_path / "out1_node_feature_label.txt").write_text(f"node_id\t{header}\tlabel\n{rows}")
        return load_dataset(tmp_path)

    (tmp_path / "out1_graph_edges.txt").write_text("node_id\tnode_id\n0\t1\n")
    dataset = read("feature(feature_amount:3)", "1\t0,2\t0\n0\t1\t1\n")
    assert (dense(dataset.x).tolist(), dataset.y.tolist()) == ([[0, 1, 0, 0], [1, 0, 1, 0]], [1, 0])
    with pytest.raises(DataError, match="line 3, column 'feature': has 1 values, but line 2 has 2"):
        read("feature", "0\t0,1\t0\n1\t1\t1\n")
    with pytest.raises(DataError, match="line 3, column 'feature': value 2, 'x', is not a number"):
        read("feature", "0\t0,1\t0\n1\t1,x\t1\n")


def test_matrix_market(load):
    assert load(MATRIX.rstrip() + " ", name="a.mtx").num_edges == 2
    assert load(MATRIX, name="a.mtx").edge_index.tolist() == [[0, 2], [1, 0]]
    assert named_edges(load(MATRIX, "id\n3\n1\n2\n", name="a.mtx")) == [("1", "2"), ("3", "1")]
    assert named_edges(load(MATRIX, "id\n2\n0\n1\n", name="a.mtx")) == [("0", "1"), ("2", "0")]
    with pytest.raises(DataError, match=r"nodes.csv: has no id '2' for row 2"):
        load(MATRIX, "id\n1\n3\n4\n", name="a.mtx")


@pytest.mark.parametrize(
    "text, message",
    [
        (MATRIX[:-6], "truncated"),
        (MATRIX.replace("3 1 2", "4 1 2"), "Line 5"),
        (MATRIX.replace("3 3 3", "3 4 3"), "must be square"),
        (MATRIX.replace("3 3 3", f"3 3 {10**9}"), "truncated"),
        (MATRIX.replace("3 3 3", f"3 3 {10**12}"), "the number of entries must be"),
        (MATRIX.replace("3 3 3", f"{2**31} {2**31} 3"), "the size must be"),
        (
            "%%MatrixMarket matrix array real skew-symmetric\n1 1\n" + "1\n" * 9,
            "must be in coordinate format",
        ),
        ("1 2\n", "another format"),
    ],
)
def test_faulty_matrix_market(load, text, message):
    with pytest.raises(DataError, match=f"a.mtx: .*{message}"):
        load(text, name="a.mtx")


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"edge_index": [[0], [3]]}, r"edge_index\[1, 0\] is 3, outside 0 to 2"),
        ({"edge_index": EDGES / 2}, "edge_index must hold whole numbers"),
        ({"edge_index": [0, 1]}, "edge_index must have shape"),
        ({"x": np.ones((2, 2))}, "x must have one row for each"),
        ({"x": [[0], [np.nan], [1]]}, r"x\[1, 0\] is nan"),
        ({"x": ["a", "b", "c"]}, "x must hold real numbers"),
        ({**CSR, "x_data": [1, 1e300]}, r"x\[2, 1\] is inf"),
        ({**CSR, "x_indices": [0, 2]}, r"x_indices\[1\] is 2"),
        ({**CSR, "x_indptr": [0, 2, 1, 2]}, "x_indptr must rise"),
        ({"x_data": [1.0]}, "has no array 'x_indices'"),
        ({"y": [0, 0.5, 1]}, r"y\[1\] is 0.5"),
        ({"y": [0, 10**9, 1]}, r"y\[1\] is 1000000000"),
        ({"node_names": ["a", "b", "a"]}, r"node_names\[2\] repeats 'a'"),
        ({"train_mask": [1, 1, 0], "test_mask": [0, 1, 1]}, "node 1 is in two parts of split 0"),
        ({"train_mask": [1, 0], "test_mask": [0, 1]}, "the train mask has shape"),
        ({"y": np.array([Tripwire()] * 3)}, "y holds pickled objects"),
    ],
)
def test_faulty_npz(load, arrays, message):
    with pytest.raises(DataError, match=f"a.npz: {message}"):
        load(npz(**arrays), name="a.npz")


def test_damaged_npz(load):
    whole = npz(x=np.full((3, 2), 7.0))
    for content in (b"", whole[:-30], whole.replace(np.float64(7).tobytes(), bytes(8), 1)):
        with pytest.raises(DataError, match=r"a.npz: .*damaged"):
            load(content, name="a.npz")


def test_pickles_are_never_loaded(load):
    assert load(npz(metadata=np.array([Tripwire()])), name="a.npz").num_edges == 2
    for name in ("a.pt", "a.pkl.gz", "a.npz", "a.csv", "a.parquet"):
        with pytest.raises(DataError, match=name):
            load(pickle.dumps(Tripwire()), name=name)


def test_sources_that_cannot_be_read(load, tmp_path):
    for source, options, message in [
        ("corra", {}, "corra: no such file or folder, nor one of .* cora"),
        (tmp_path, {}, "is not a Geom-GCN, MUSAE or prepared folder"),
        ("cora", {"label": "topic"}, "takes no --label"),
    ]:
        with pytest.raises(DataError, match=message):
            load_dataset(source, **options)
    load("0,1\n")
    with pytest.raises(DataError, match=r"absent.csv: No such file"):
        load_dataset(tmp_path / "edges.csv", nodes=tmp_path / "absent.csv")


def test_npz_needs_no_slow_import(tmp_path):
    (tmp_path / "a.npz").write_bytes(npz())
    script = (
        "import sys, fastfagcn.data as data; data.load_dataset(sys.argv[1]);"
        "assert not {'pandas', 'pyarrow', 'torch', 'torch_geometric'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "a.npz"]).returncode == 0


@pytest.fixture
def data():
    from torch_geometric.data import Data

    masks = {"train_mask": torch.tensor([[1, 0], [0, 1], [0, 0]]).bool(), "test_mask": torch.arange(3) == 2}
    y = torch.tensor([[1.0], [0.0], [torch.nan]])
    return Data(x=torch.eye(3, dtype=torch.bfloat16), edge_index=torch.tensor(EDGES), y=y, **masks)


def test_pyg_data(data, device):
    dataset = load_dataset(data.to(device))
    assert (dataset.edge_index.tolist(), dataset.y.tolist()) == (EDGES.tolist(), [1, 0, -1])
    assert [[part.tolist() for part in split] for split in dataset.splits] == [[[0], [], []], [[1], [], []]]
    data.x = data.x.float().to_sparse()
    data.adj_t = torch.sparse_coo_tensor(
        data.pop("edge_index").flip(0), torch.ones(2, device=device), (3, 3), check_invariants=True
    )
    assert load_dataset(data).x.format == "csr"
    assert_same_dataset(load_dataset(data), dataset)


def test_skipped_labels_and_masks_are_not_checked(load, data):
    skip, masks = ["label", "split"], {"train_mask": [1, 1, 0], "test_mask": [0, 1, 1]}
    data.y, data.test_mask = torch.tensor([0, 1, -100]), torch.ones(3)
    for dataset in (load_dataset(data, skip=skip), load(npz(y=data.y, **masks), name="a.npz", skip=skip)):
        assert (dataset.num_nodes, dataset.y, dataset.splits) == (3, None, [])


def test_faulty_pyg_data(data):
    data.edge_index = data.edge_index + 1
    with pytest.raises(DataError, match=r"Data.edge_index\[1, 1\] is 3"):
        load_dataset(data)
    with pytest.raises(TypeError, match="got dict"):
        load_dataset({})


def test_a_named_data_set_is_fetched_once(data, tmp_path, monkeypatch):
    names = []

    def planetoid(root, name):
        names.append(name)
        if name == "PubMed":
            raise ConnectionError("offline")
        return [data]

    monkeypatch.setenv("FASTFAGCN_CACHE", str(tmp_path))
    monkeypatch.setattr("torch_geometric.datasets.Planetoid", planetoid)
    for name in ("cora", "Cora"):
        assert_same_dataset(load_dataset(name), load_dataset(data))
    assert names == ["Cora"]
    with pytest.raises(DataError, match=r"pubmed: .* could not download it .*offline"):
        load_dataset("pubmed")
    # This one is part of PyG's source.
    assert load_dataset("KarateClub").num_edges == 156
