"""Which column of a node table plays which part, and how it becomes features or classes."""

import io
import json
import re
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastfagcn.cli.parser import parse_arguments
from fastfagcn.data import DataError, load_dataset, save_dataset
from fastfagcn.data.options import TableOptions
from tests.data.compare import assert_same_dataset, dense, named_edges

EDGES = "source,target\n0,1\n"


def table(**columns):
    frame = pd.DataFrame(columns)
    return frame.to_csv(index="id" not in columns, index_label="id")


def features(dataset):
    return dict(zip(dataset.feature_names, dense(dataset.x).T.tolist(), strict=True))


@pytest.mark.parametrize("gap", ["", "NaN", "NULL", "\\N", "#N/A", "?"])
def test_categories_and_gaps(load, gap):
    dataset = load(EDGES, table(age=[10, gap, 20, 60], plan=["pro", "none", gap, "Pro"]))
    assert features(dataset) == {
        "age": [10, 30, 20, 60],
        "age is missing": [0, 1, 0, 0],
        "plan=": [0, 0, 1, 0],
        "plan=none": [0, 1, 0, 0],
        "plan=pro": [1, 0, 0, 1],
    }
    assert dataset.notes[2:] == ["numbers with gaps, which get the mean: 'age'", "categories: 'plan'"]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.none() | st.integers(-99, 99), st.sampled_from("abc")), min_size=4, max_size=9))
def test_the_features_are_those_of_pandas(load, rows):
    frame = pd.DataFrame([(1, "a"), *rows], columns=["n", "c"]).astype({"n": float})
    expected = pd.get_dummies(frame.fillna(frame["n"].mean()), prefix_sep="=").astype(float)
    found = features(load(EDGES, table(**frame)))
    assert found.pop("n is missing", [0] * len(frame)) == frame["n"].isna().tolist()
    pd.testing.assert_frame_equal(pd.DataFrame(found), expected, rtol=1e-6)


def test_parquet_and_prepared_folders_give_the_same(load, tmp_path):
    text = table(age=[10, None, 20], plan=["pro", None, "pro"], day=["2024-01-31"] * 3, label=list("aba"))
    expected = load("source,target,weight\n0,1,2.5\n", text)
    pd.read_csv(io.StringIO(text), parse_dates=["day"], dtype={"plan": "category"}).to_parquet(
        tmp_path / "nodes.parquet"
    )
    save_dataset(expected, tmp_path / "prepared")
    for source in ({"source": "edges.csv", "nodes": "nodes.parquet"}, {"source": "prepared"}):
        found = load_dataset(**{key: tmp_path / name for key, name in source.items()})
        assert_same_dataset(found, expected)
        assert (found.columns, found.notes) == (expected.columns, expected.notes)
    manifest = tmp_path / "prepared" / "dataset.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"columns": [{"name": 3}]}))
    with pytest.raises(DataError, match=r"dataset\.json: its columns are damaged"):
        load_dataset(tmp_path / "prepared")


def test_gaps_and_text_do_not_change_how_numbers_are_read(load):
    dataset = load(EDGES, table(a=["1.234", "NA", "1.234"], tags=["1,5", "x", "x"]))
    assert features(dataset)["a"] == pytest.approx([1.234] * 3)
    assert features(load(EDGES, "id;a\n0;0,5\n1;\n2;1,5\n"))["a"] == [0.5, 1, 1.5]


def test_only_the_most_frequent_categories_get_a_feature(load):
    towns = [f"t{k:03}" for k in range(100) for _ in range(3)] + ["a", "b", "b"]
    dataset = load(EDGES, table(town=towns))
    assert dataset.feature_names == [f"town=t{k:03}" for k in range(100)]
    assert dataset.x.sum(1).tolist() == [1] * 300 + [0] * 3
    assert "categories, of which the 100 most frequent: 'town'" in dataset.notes


@pytest.mark.parametrize(
    "name, cells, reason",
    [
        ("customer_id", range(9000, 9300, 10), "ids or free text"),
        ("accountId", range(9000, 9300, 10), "ids or free text"),
        ("name", [f"user {k % 28}" for k in range(30)], "ids or free text"),
        ("index", range(30, 0, -1), "numbers the rows"),
        ("since", ["2024-01-31 10:00", "1/2/24"] * 15, "dates"),
        ("since", ["31.01.2024"] * 30, "dates"),
        ("since", ["2024-01-31T10:00Z"] * 30, "dates"),
        ("remarks", [""] * 30, "empty"),
    ],
)
def test_columns_that_describe_no_node_are_left_out_by_name(load, name, cells, reason):
    text = table(**{name: cells, "paid": np.arange(30) * 2})
    dataset = load(EDGES, text)
    assert dataset.feature_names == ["paid"] and f"left out ({reason}): '{name}'" in dataset.notes
    assert load(EDGES, text, features=[name]).feature_names[0].startswith(name)


def test_the_options_name_the_columns(load):
    text = table(
        id=[7, 7, 7], key=[0, 1, 2], zone=[10, 20, 10], shop_id=[4, 4, 5], a=[1, 2, 3], y=list("aba")
    )
    dataset = load(EDGES, text, id="Key", label="y", categorical="zone", ignore=["id", "a"])
    assert dataset.feature_names == ["zone=10", "zone=20", "shop_id=4", "shop_id=5"]
    assert dataset.notes == [
        "edges: from 'source' to 'target'",
        "nodes: id 'key', label 'y'",
        "categories: 'zone', 'shop_id'",
        "left out: 'id', 'a'",
    ]
    assert load(EDGES, text, id="key", features=[]).x is None


@pytest.mark.parametrize("option", ["id", "label", "features", "ignore", "categorical", "weight"])
def test_a_misspelled_column_is_refused(load, option):
    with pytest.raises(DataError, match="column 'agee'"):
        load(EDGES, table(age=[1, 2]), **{option: "agee"})


def test_every_command_takes_every_option():
    words = "--nodes n --label l --id i --ends a,b --weight w --features f --ignore x --ignore y,z"
    words += " --categorical c --unlabelled=-1 --partial"
    for command in ("info d", "train d", "prepare d --out o", "predict r d --out o", "explain r d"):
        options = TableOptions.take(parse_arguments(f"{command} {words}".split()))
        assert set(options.given()) == {spec.name for spec in fields(TableOptions)}
        assert (options.ends, options.ignore, options.unlabelled) == (("a", "b"), ("x", "y", "z"), ("-1",))
    assert parse_arguments(["info", "--unlabelled", ""])["unlabelled"] == []


@pytest.mark.parametrize("cells", [[31, 45, "4o"], ["12%", "5%", "5%"], ["$1,200.50", "$3", "$3"]])
def test_numbers_that_cannot_be_read_do_not_become_categories(load, cells):
    with pytest.raises(DataError, match=r"line \d, column 'a': .* is not a number; .* --categorical"):
        load(EDGES, table(a=cells))
    assert load(EDGES, table(a=cells), categorical=["a"]).num_features == len(set(cells))


@pytest.mark.parametrize("name", ["user_id", "user"])
def test_a_row_index_is_not_preferred_to_a_column_of_ids(load, name):
    text = f",{name},label,f\n0,2,a,0.1\n1,0,b,0.9\n2,1,a,0.2\n"
    with pytest.raises(DataError, match=f"may refer to '{name}' or to the unnamed row index.* --id"):
        load(EDGES, text)
    assert load(EDGES, text, id=name).edge_index.tolist() == [[1], [2]]
    assert load(EDGES, text, id="").edge_index.tolist() == [[0], [1]]
    assert load(EDGES, ",label,f\n0,a,5\n1,b,6\n").feature_names == ["f"]


@pytest.mark.parametrize(
    "rows", ["Total,,3\n", "All,,3\n", "Total (2),,3\n", "Grand total:,1,3\n", "SUM,,3\nAverage,0.5,1.5\n"]
)
def test_totals_are_no_node(load, rows):
    text = "id,label,f\n0,0,1\n1,1,2\n"
    dataset = load(EDGES, text + rows)
    assert_same_dataset(dataset, load(EDGES, text))
    assert "left out: line 4, a row of totals" in dataset.notes


def test_a_word_with_edges_is_no_total(load):
    assert load("source,target\noil,total\n", "id,f\noil,1\ntotal,2\n").num_nodes == 2
    for edges in ("source,target\n1,2\n2,3\nTotal,5\n", "source,target,weight\n1,2,1\n2,3,4\nTotal,,5\n"):
        with pytest.raises(DataError, match="line 4, column 'source': is a row of totals"):
            load(edges)


def test_a_table_may_list_only_the_labelled_nodes(load):
    edges, nodes = "source,target\ncy,di\nann,cy\ndi,bob\n", "id,label\nbob,x\nann,y\nTotal,\n"
    dataset = load(edges, nodes)
    assert (dataset.ids.tolist(), dataset.y.tolist()) == (["bob", "ann", "cy", "di"], [0, 1, -1, -1])
    assert named_edges(dataset) == named_edges(load(edges)) and dataset.x is None
    assert "only in the edges, and so without a label: 2 nodes" in dataset.notes
    # A first edge between two unlisted nodes is not a header.
    assert_same_dataset(load(edges.split("\n", 1)[1], nodes), dataset)
    with pytest.raises(DataError, match=r"line 3, column 'source': the id 'ann' is not .* has 'Ann'"):
        load(edges, nodes.replace("ann", "Ann"))
    with pytest.raises(DataError, match="line 2, column 'source': the id 'cy' is not in"):
        load(edges, "id,label\n1,x\n2,y\n")


def test_a_table_with_features_must_be_said_to_be_partial(load):
    edges, nodes = "source,target\n0,1\n1,2\n", "id,label,f,c\n0,x,1,u\n1,y,3,u\n"
    with pytest.raises(DataError, match=r"the id '2' is not in .* --partial"):
        load(edges, nodes)
    found = features(load(edges, nodes, partial=True))
    assert found == {"f": [1, 3, 2], "f is missing": [0, 0, 1], "c=": [0, 0, 1], "c=u": [1, 1, 0]}


@pytest.mark.parametrize(
    "cells, message",
    [
        (["100.00", "103.37", "103.37"], "line 3, column 'y': '103.37' is a quantity"),
        (["$5", "$7"], "is a quantity"),
        (["1e-3", "2e-3"], "is a quantity"),
        (list(range(18, 60)), "is a quantity"),
        (["a", "b", "a|b", "b|a"], r"line 4, column 'y': 'a\|b' is several labels"),
        (["red; big", "big; old", "old; red"], "is several labels"),
        (["['a']", "['a', 'b']", "['b']"], "is several labels"),
        *[
            (["a", "b", f"a{mark}b", f"b{mark}a"], "line 4.* is several labels")
            for mark in (" ", *"/+&", " & ")
        ],
        (["1", "2", "1,2"], "is a quantity"),
    ],
)
def test_targets_that_are_not_one_class(load, cells, message):
    with pytest.raises(DataError, match=f"{message}.* --categorical 'y'"):
        load(EDGES, table(y=cells), label="y")
    assert load(EDGES, table(y=cells), label="y", categorical=["y"]).num_classes == len(set(cells))


@pytest.mark.parametrize(
    "cells",
    [
        list(range(40)),
        [1990, 2000, 2010],
        ["Salem, OR", "Bend, OR"],
        ["A", "A+"],
        ["good", "very good", "very bad", "bad"],
    ],
)
def test_targets_that_are_classes(load, cells):
    assert load(EDGES, table(label=cells)).num_classes == len(cells)


def test_a_list_of_labels_in_parquet(load, tmp_path):
    load(EDGES)
    pd.DataFrame({"id": [0, 1], "label": [["a"], ["a", "b"]]}).to_parquet(tmp_path / "nodes.parquet")
    with pytest.raises(DataError, match="can have only one label"):
        load_dataset(tmp_path / "edges.csv", nodes=tmp_path / "nodes.parquet")


@pytest.mark.parametrize(
    "cells, markers",
    [
        (["0", "1", "None", "\\N"], r"'None', '\\N'"),
        (["E", "N", "\\N", "\\N"], r"'\\N'"),
        ([1, 2, -1, -1], "'-1'"),
    ],
)
def test_rows_without_a_label_are_counted_and_can_be_kept(load, cells, markers):
    dataset = load(EDGES, table(label=cells))
    assert dataset.y.tolist() == [0, 1, -1, -1]
    assert f'no label: 2 rows with {markers}; --unlabelled "" keeps them' in dataset.notes
    assert load(EDGES, table(label=cells), unlabelled=[]).y.min() == 0


def test_unlabelled_settles_doubtful_labels(load):
    assert load(EDGES, table(label=[0, 1, -1]), unlabelled=-1).y.tolist() == [0, 1, -1]
    assert load(EDGES, table(label=["EU", "NA", "tbd"]), unlabelled=["tbd"]).class_names == ["EU", "NA"]


@pytest.mark.parametrize("word", ["unknown", "Unknown", "unlabeled", "None", "NA", "-"])
def test_a_word_for_no_label_among_names_is_asked_about(load, word):
    text = table(label=["cat", "dog", word, "?"])
    with pytest.raises(DataError, match=f"line 4, column 'label': '{word}' may be a class or a") as error:
        load(EDGES, text)
    missing, kept = (answer.split(",") for answer in re.findall('--unlabelled="(.*?)"', str(error.value)))
    assert load(EDGES, text, unlabelled=missing).y.tolist() == [0, 1, -1, -1]
    dataset = load(EDGES, text, unlabelled=kept)
    assert set(dataset.class_names) == {"cat", "dog", word} and dataset.y[-1] == -1


@pytest.mark.parametrize(
    "form", ["{},{},{}", "{}, {}, {}", "[{}, {}, {}]", "[ {}  {}\n {}]", "({}, {}, {})", "{} {} {}"]
)
def test_a_vector_in_a_cell(load, form):
    values = np.random.default_rng(0).normal(size=(30, 3)).round(3) + 2
    text = table(v=[form.format(*row) for row in values], price=["2,5"] * 30)
    dataset = load(EDGES, text)
    assert dataset.feature_names == ["v[0]", "v[1]", "v[2]", "price"]
    np.testing.assert_array_equal(dataset.x[:, :3], np.float32(values))
    assert load(EDGES, text, features=["v"]).num_features == 3
    assert load(EDGES, text, categorical=["v"]).num_features == 31


def test_two_numbers_in_a_cell_are_a_vector_only_by_name(load):
    found = features(load(EDGES, table(feat=["0,1", "3,2", None], size=["0,5", "3,5", "1,5"])))
    assert (found["feat[0]"], found["feat[1]"], found["size"]) == ([0, 3, 1.5], [1, 2, 1.5], [0.5, 3.5, 1.5])
    assert found["feat[1] is missing"] == [0, 0, 1]


def test_a_vector_of_another_length_is_named(load):
    with pytest.raises(DataError, match="line 22, column 'v': has 2 values, but other rows have 3"):
        load(EDGES, table(v=["[1, 2, 3]"] * 20 + ["[1, 2]"]))


def test_vectors_in_parquet_may_have_gaps(load, tmp_path):
    load("source,target\n0,1\n2,3\n")
    columns = {"id": [0, 1, 2], "v": [None, [1, 2], [3, 6]], "text": ["[1 2]", None, "[3 6]"]}
    pd.DataFrame(columns).to_parquet(tmp_path / "nodes.parquet")
    found = features(load_dataset(tmp_path / "edges.csv", nodes=tmp_path / "nodes.parquet", partial=True))
    assert (found["v[1]"], found["text[1]"]) == ([4, 2, 6, 4], [2, 4, 6, 4])


def test_lists_of_any_length_are_no_vectors(load):
    dataset = load(EDGES, table(friends=[str(list(range(k + 1))) for k in range(30)]))
    assert dataset.x is None and "left out (ids or free text): 'friends'" in dataset.notes


def test_a_long_quoted_cell_is_one_cell(load):
    dataset = load(
        EDGES, table(label=["x" * 10**6, "b", "b"], note=["a|," * 100_001, "one", "two"], f=[1, 2, 4])
    )
    assert features(dataset) == {"f": [1, 2, 4]} and len(dataset.class_names[1]) == 10**6


ROWS = [(7, 0.5, "cat"), (5, 1.5, "dog"), (6, 2.5, "cat")]


@pytest.mark.parametrize("header", [[], [("who", "size", "kind")], [("Pets",), ("id", "size", "label")]])
@pytest.mark.parametrize("delimiter", ",\t ")
def test_ids_and_labels_by_place(load, header, delimiter):
    text = "# remark\n" + "".join(delimiter.join(map(str, row)) + "\n" for row in [*header, *ROWS])
    dataset = load("5,7\n", text, id=1, label=3)
    assert (dataset.ids.tolist(), dataset.y.tolist()) == (["7", "5", "6"], [0, 1, 0])
    assert features(dataset) == {"size" if header else "2": [0.5, 1.5, 2.5]}


def test_a_header_of_words_above_words_is_no_node(load):
    text = table(id=[f"u{k}" for k in range(30)], kind=["cat", "dog"] * 15).replace("id", "who")
    with pytest.raises(DataError, match=r"no edge names 'who', so a title, header.* --partial"):
        load("u1,u2\n", text, id=1, label=2)
    assert load("u1,u2\n", text, id=1, label="kind").num_nodes == 30
    assert load("u1,u2\n", text, id=1, label=2, partial=True).num_nodes == 31


@pytest.mark.parametrize("rows", [",kg\na,1\nb,2\n", "a,1\nb,2\nTotal,3\n"])
def test_a_row_too_many_does_not_shift_the_row_order(load, rows):
    with pytest.raises(DataError, match=r"no edge names '2', so .* units or totals"):
        load(EDGES, "label,weight\n" + rows, id="row-from-0")


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("header, label", [("label,f\n", None), ("", 1)])
def test_ids_by_row_order(load, start, header, label):
    edges, nodes = f"{start},{start + 1}\n{start + 2},{start}\n", header + "a,0.5\nb,1.5\na,2.5\n"
    with pytest.raises(DataError, match=r"--id 1 --label 2; .* --id row-from-0 or --id row-from-1"):
        load(edges, nodes)
    dataset = load(edges, nodes, id=f"row-from-{start}", label=label)
    assert (dataset.edge_index.tolist(), dataset.y.tolist()) == ([[0, 2], [1, 0]], [0, 1, 0])
    assert dataset.x.tolist() == [[0.5], [1.5], [2.5]]
    with pytest.raises(DataError, match=f"give --id row-from-{start}"):
        load(edges, nodes, id=f"row-from-{1 - start}", label=label)


def test_a_blank_row_does_not_shift_the_row_order(load):
    with pytest.raises(DataError, match=r"line 3.* blank"):
        load(EDGES, "label\na\n\nb\na\n", id="row-from-0")


def test_the_named_table_is_read_whatever_lies_beside_it(tmp_path):
    (tmp_path / "shop_edges.csv").write_text(EDGES)
    (tmp_path / "shop_target.csv").write_text(table(target=[0, 1], age=[30, 40]))
    (tmp_path / "shop.json").write_text('{"0": [0], "1": [2]}')
    dataset = load_dataset(tmp_path / "shop_edges.csv", nodes=tmp_path / "shop_target.csv", label="target")
    assert features(dataset) == {"age": [30, 40]}


def test_public_tables_load_as_they_are(data_dir):
    if not (folder := data_dir / "tables").is_dir():
        pytest.skip(f"no tables in {folder}")
    tolokers = load_dataset(
        folder / "tolokers/edges.tsv.gz", nodes=folder / "tolokers/nodes.tsv", label="banned"
    )
    assert (tolokers.x.shape, tolokers.num_edges, tolokers.num_classes) == ((11758, 10), 519_000, 2)
    airports = load_dataset(
        folder / "airports/routes.csv", nodes=folder / "airports/airports.csv", label="dst"
    )
    assert (airports.feature_names, airports.class_names) == (["lat", "lon", "alt"], list("AENOSUZ"))
    assert airports.edge_weight.max() > 1


@pytest.mark.parametrize("name", ["user_id", "node"])
def test_two_columns_of_the_same_ids_are_asked_about(load, name):
    edges, nodes = "source,target\n1,2\n", f"id,{name},label\n1,3,a\n2,1,b\n3,2,c\n"
    with pytest.raises(DataError, match=f"column '{name}': has the ids in another order.* --id"):
        load(edges, nodes)
    assert load(edges, nodes, id=name).edge_index.tolist() == [[1], [2]]
    assert load(edges, f"id,{name}\n1,1\n2,2\n").num_nodes == 2


@pytest.mark.parametrize("gap", ["NA", "NULL", "\\N"])
def test_a_missing_end_is_no_new_node(load, gap):
    edges, nodes = f"source,target\n1,2\n2,{gap}\n", "id,label\n1,a\n"
    with pytest.raises(DataError, match=r"line 3, column 'target': .* is no id"):
        load(edges, nodes)
    assert load(edges, f"{nodes}{gap},b\n").num_nodes == 3
