"""The ends and weights of edges, and the splits, in every source."""

import io

import numpy as np
import pandas as pd
import pytest
import torch

from fastfagcn.data import DataError, Dataset, load_dataset
from tests.data.compare import named_edges

EDGE_INDEX, WEIGHTS = np.array([[0, 1, 2], [1, 2, 0]]), [0.5, 1, 50]
MATRIX = "%%MatrixMarket matrix coordinate real {}\n% remark\n3 3 3\n2 1 0.5\n3 2 {}\n3 3 50\n"


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def weighted(dataset):
    return dict(zip(map("".join, named_edges(dataset)), dataset.edge_weight.tolist(), strict=True))


@pytest.mark.parametrize(
    "header", ["month,payer,payee", "source,from,to", "time,a,b", "a,b,c"], ids=lambda text: text
)
def test_doubtful_ends_are_asked_for(load, header):
    text = f"{header}\n1,3,7\n1,5,2\n"
    with pytest.raises(DataError, match="name the two with --ends"):
        load(text)
    for ends in (header.upper().split(",")[1:], [2, 3]):
        assert named_edges(load(text, ends=ends)) == [("3", "7"), ("5", "2")]


@pytest.mark.parametrize("ids", [["0", "1", "2"], ["ann", "bob", "cy"]])
@pytest.mark.parametrize("delimiter", ",\t ")
def test_rows_may_differ_in_width_after_the_named_ends(load, ids, delimiter):
    pairs = [(ids[k % 3], ids[(k + 1) % 3]) for k in range(6)]
    rows = [[*pair, "2", *["#tag"] * tags] for pair, tags in zip(pairs, [4, 1, 1, 0, 2, 1], strict=True)]
    text = "".join(delimiter.join(row) + "\n" for row in rows)
    dataset = load(text, ends=[1, 2], weight=3)
    assert named_edges(dataset) == pairs and dataset.edge_weight.tolist() == [2] * 6
    with pytest.raises(DataError, match="line 7: has 1 cell"):
        load(text + ids[0], ends=[1, 2])


def test_ends_by_place_need_no_header(load):
    dataset = load("Jan,Mon,ann,bob\nFeb,Tue,bob,cy\n", "id\nann\nbob\ncy\n", ends=[3, 4])
    assert named_edges(dataset) == [("ann", "bob"), ("bob", "cy")]
    for ends, message in [([1, 9], "no column '9'"), ([0, 1], "no column '0'"), ([1], "two columns")]:
        with pytest.raises(ValueError, match=message):
            load("0,1\n", ends=ends)


@pytest.mark.parametrize("size", [3, 4, 150])
@pytest.mark.parametrize(
    "form", [{"header": False, "index": False}, {}, {"sep": " ", "header": False, "index": False}]
)
def test_an_adjacency_matrix_is_not_an_edge_list(load, size, form):
    matrix = pd.DataFrame(np.roll(np.eye(size, dtype=int), 1, 0))
    with pytest.raises(DataError, match="--ends"):
        load(matrix.to_csv(**form))


@pytest.mark.parametrize(
    "text, options",
    [
        ("source,target,Weight\n0,1,0\n1,2,1\n2,0,2.5\n", {}),
        ("weight;target;source\n0;1;0\n1;2;1\n2,5;0;2\n", {}),
        ("a,b,amount\n0,1,0\n1,2,1\n2,0,2.5\n", {"weight": "amount"}),
        ("0 1 0\n# remark\n1 2 1\n2 0 2.5\n", {"weight": 3}),
        ("0 1 {'weight': 0}\n1 2 {}\n2 0 {'kind': 'a b', 'weight': np.float64(2.5)}\n", {}),
        ("0,1,{'weight': 0, 'on': True}\r\n1,2,{'on': False}\r\n2,0,{'weight': 2.5}\r\n", {}),
    ],
)
def test_weights_in_tables(load, text, options):
    dataset = load(text, **options)
    assert weighted(dataset) == {"01": 0, "12": 1, "20": 2.5} and dataset.edge_weight.dtype == np.float32
    assert load(text, weight="none", ends=["a", "b"] if "amount" in text else None).edge_weight is None


def test_other_columns_are_named_and_not_taken_for_weights(load):
    dataset = load("source,target,amount\n0,1,5\n")
    assert dataset.edge_weight is None and "left out 'amount' (--weight" in dataset.notes[0]
    assert load("source,target,weight\n0,1,1\n").edge_weight is None


@pytest.mark.parametrize("cell", ["-1", "", "nan", "inf", "1e39", "heavy"])
def test_a_weight_that_cannot_be_used(load, cell):
    text = f"source,target,weight\n0,1,2\n\n1,2,{cell}\n"
    with pytest.raises(DataError, match=r"edges.csv, line 4, column 'weight': .* --weight none"):
        load(text)
    assert load(text, weight="none").num_edges == 2


def test_weights_in_matrix_market(load):
    assert weighted(load(MATRIX.format("general", 0), name="a.mtx")) == {"10": 0.5, "22": 50}
    dataset = load(MATRIX.format("symmetric", 2), "id\n3\n1\n2\n", name="a.mtx")
    assert weighted(dataset) == {"21": 0.5, "12": 0.5, "32": 2, "23": 2, "33": 50}
    with pytest.raises(DataError, match=r"a.mtx, line 5: holds -2.0; an edge weight"):
        load(MATRIX.format("symmetric", -2), name="a.mtx")
    assert load(MATRIX.format("general", -2), name="a.mtx", weight="none").num_edges == 3


def test_weights_in_arrays(load):
    from torch_geometric.data import Data

    def sources(weights):
        edge_index, values = torch.tensor(EDGE_INDEX), torch.tensor(weights)
        csr = {"adj_data": weights, "adj_indices": [1, 2, 0], "adj_indptr": range(4), "adj_shape": [3, 3]}
        adj_t = torch.sparse_coo_tensor(edge_index.flip(0), values, (3, 3), check_invariants=True)
        yield lambda **how: load(npz(edge_index=EDGE_INDEX, edge_weight=weights), name="a.npz", **how)
        yield lambda **how: load(npz(**csr), name="a.npz", **how)
        yield lambda **how: load_dataset(Data(edge_index=edge_index, edge_weight=values, num_nodes=3), **how)
        yield lambda **how: load_dataset(Data(adj_t=adj_t, num_nodes=3), **how)
        yield lambda **how: load_dataset(Dataset("a", EDGE_INDEX, 3, edge_weight=np.array(weights)), **how)

    for read in sources(WEIGHTS):
        assert weighted(read()) == {"01": 0.5, "12": 1, "20": 50}
    for read in sources([1.0, -1, 1]):
        with pytest.raises(DataError, match=r"\[\d\] is -1.0; an edge weight"):
            read()
        assert read(weight="none").edge_weight is None
    with pytest.raises(DataError, match="one weight for each of the 3 edges"):
        load(npz(edge_index=EDGE_INDEX, edge_weight=[1, 2]), name="a.npz")
    undirected = load(npz(edges=[[0, 1], [2, 2]], edge_weights=[3, 4]), name="a.npz")
    assert undirected.num_edges == 3 and weighted(undirected) == {"01": 3, "10": 3, "22": 4}


@pytest.mark.parametrize(
    "keys",
    [
        {"train_idx": [2, 0], "val_idx": [1], "test_idx": [3]},
        {"idx_train": [[0, 2]], "idx_val": [[1]], "idx_test": [[3]]},
        {"train_mask": [1, 0, 1, 0], "valid_mask": [0, 1, 0, 0], "test_indices": [3]},
        {"train_ids": [0, 2], "validation_mask": [0, 1, 0, 0], "test_idx": np.arange(4) == 3},
    ],
)
def test_splits_under_their_usual_names(load, keys):
    dataset = load(npz(edge_index=EDGE_INDEX, y=[0, 1, 0, 1], holdout=[1], **keys), name="a.npz")
    assert [[part.tolist() for part in split] for split in dataset.splits] == [[[0, 2], [1], [3]]]
    assert dataset.notes == ["left out: 'holdout'"]


@pytest.mark.parametrize(
    "test, message", [([3], r"test_idx\[0\] is 3"), ([0], "in two parts"), ([[[1]]], "test")]
)
def test_faulty_split_indices(load, test, message):
    with pytest.raises(DataError, match=message):
        load(npz(edge_index=EDGE_INDEX, train_idx=[0], test_idx=test), name="a.npz")


@pytest.mark.parametrize("form", [{"header": False, "index": False}, {"index": False}, {}])
def test_an_edge_in_each_column_is_refused(load, form):
    with pytest.raises(DataError, match="--ends"):
        load(pd.DataFrame([range(8), range(1, 9)]).to_csv(**form))


@pytest.mark.parametrize("times", ["start,end", "from,to"])
def test_a_period_is_not_taken_for_the_ends(load, times):
    with pytest.raises(DataError, match="name the two with --ends"):
        load(f"payer,payee,{times}\n7,8,1,2\n")
    assert named_edges(load(f"id,date,{times}\n7,8,1,2\n")) == [("1", "2")]
