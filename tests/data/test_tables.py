"""Edge lists with node tables: as people save them, and with the mistakes that people make."""

import bz2
import gzip
import io
import lzma
import re
import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastfagcn.data import DataError, load_dataset
from tests.data.compare import assert_same_dataset, named_edges

NODES = """\
id,label,split,age,income
007,cat,train,31,1250.5
NA,dog,val,45,0.25
Zoë,cat,test,27,-3.75
Ann Lee,,,52,12000.75
7,bird,train,19,88.125
"""
EDGES = """\
source,target
007,NA
Zoë,Ann Lee
7,007
NA,Zoë
"""


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def below_header(extra):
    return lambda text: text.replace("\n", "\n" + extra, 1)


SAVED_AS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "quoted decimal commas": lambda text: re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', text),
    "thousands": lambda text: text.replace("12000.75", '"12,000.75"'),
    "tabs": lambda text: text.replace(",", "\t"),
    "bars": lambda text: text.replace(",", "|"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2),
    "no last line break": str.rstrip,
    "blank rows": lambda text: "\n\n" + text.replace("\n", "\n\n") + "  \n",
    "rows of delimiters": below_header(",,,,\n,\n"),
    "title": lambda text: "Export from Monday to Friday\n\n" + text,
    "title with a delimiter": lambda text: "Exported on,2024-01-31\n" + text,
    "padded title": lambda text: "My graph,,,,\n" + text,
    "separator line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "comments": lambda text: "# made by a script\n" + below_header("# checked\n")(text),
    "commented header": lambda text: "# " + text,
    "capitals": lambda text: (
        text.split("\n", 1)[0].upper() + "\n" + text.split("\n", 1)[1].replace("train", "Train")
    ),
    "quoted": each_line(lambda line: ",".join(f'"{cell}"' for cell in line.split(","))),
    "quoted after spaces": each_line(lambda line: ", ".join(f'"{cell}"' for cell in line.split(","))),
    "quoted between spaces": each_line(lambda line: " ".join(f'"{cell}"' for cell in line.split(","))),
    "padded": each_line(lambda line: line.replace(",", " , ") + " "),
    "trailing delimiters": each_line(lambda line: line + ",,"),
    "one trailing delimiter": lambda text: text.rstrip() + ",\n",
    "empty first column": each_line(lambda line: "," + line),
    "row index": lambda text: "".join(f"{k or ''},{line}\n" for k, line in enumerate(text.splitlines())),
    "columns reversed": lambda text: (
        text if "age" in text else each_line(lambda r: ",".join(r.split(",")[::-1]))(text)
    ),
}


def test_clean_files(load):
    dataset = load(EDGES, NODES)
    assert dataset.ids.tolist() == ["007", "NA", "Zoë", "Ann Lee", "7"]
    assert dataset.edge_index.tolist() == [[0, 2, 4, 1], [1, 3, 0, 2]]
    assert (dataset.class_names, dataset.y.tolist()) == (["bird", "cat", "dog"], [1, 2, 1, -1, 0])
    assert dataset.feature_names == ["age", "income"]
    assert dataset.x.T.tolist() == [[31, 45, 27, 52, 19], [1250.5, 0.25, -3.75, 12000.75, 88.125]]
    assert [part.tolist() for part in dataset.splits[0]] == [[0, 4], [1], [2]]
    assert (dataset.edge_index.dtype, dataset.x.dtype, dataset.y.dtype) == (np.int32, np.float32, np.int64)


@pytest.mark.parametrize("form", SAVED_AS)
def test_saved_forms_give_the_clean_result(load, form):
    save = SAVED_AS[form]
    assert_same_dataset(load(save(EDGES), save(NODES)), load(EDGES, NODES))
    assert_same_dataset(load(save(EDGES)), load(EDGES))


@pytest.mark.parametrize("header", ["", "user,friend\n", "Friends\n", "Friends\nnode_1,node_2\n"])
def test_a_node_table_tells_headers_from_edges(load, header):
    assert_same_dataset(load(header + EDGES.split("\n", 1)[1], NODES), load(EDGES, NODES))


@pytest.mark.parametrize(
    "text",
    [
        "1 2\n2 30\n30 1\n",
        "  1   2\n  2\t30\n\n 30   1 \n",
        "# Nodes: 3 Edges: 3\n# FromNodeId\tToNodeId\n1\t2\n2\t30\n# half\tway\n30\t1\n",
        "% sym unweighted\n%3\n1 2 0,5\n2 30 1,5\n30 1 2,5\n",
        "a,b,type\n1,2,x\n2,30,y\n30,1,z\n",
        ",0,1\n0,1,2\n1,2,30\n2,30,1\n",
        "start,end,Target,Source\n5,6,2,1\n5,6,30,2\n5,6,1,30\n",
        "1.0,2.0\n2.0,30.0\n30.0,1.0\n",
        "1.000000e+00 2.000000e+00\n2.000000e+00 3.000000e+01\n3.000000e+01 1.000000e+00\n",
        'source,target,note\n1,2,"two\n3,4,lines"\n2,30,\n30,1,\n',
    ],
)
@pytest.mark.parametrize("nodes", [None, "id\n1\n2\n30\n"])
def test_layouts_of_numbered_edges(load, text, nodes):
    dataset = load(text, nodes)
    assert (dataset.ids.tolist(), dataset.edge_index.tolist()) == (["1", "2", "30"], [[0, 1, 2], [1, 2, 0]])


@pytest.mark.parametrize(
    "pairs",
    [
        [("007", "7"), ("7", "0")],
        [("-5", "123456789012"), ("5", "-5")],
        [("123456789012345678901", "123456789012345678902"), ("1", "2")],
        [("#python", "#java"), ("#java", "%20")],
        [("null", "nan"), ("nan", "None")],
        [("x" * 200, "y"), ("y", "x" * 201)],
        [("the", "cat"), ("from", "to"), ("cat", "to")],
        [("node1", "node2"), ("node3", "node4")],
    ],
)
def test_ids_are_text(load, pairs):
    text = "".join(f"{source},{target}\n" for source, target in pairs)
    nodes = "id\n" + "\n".join(sorted({end for pair in pairs for end in pair}))
    for dataset in (load(text), load(text, nodes), load("source,target\n" + text)):
        assert named_edges(dataset) == pairs


def test_ids_from_zero_need_no_list(load):
    assert load("2,0\n0,1\n").ids is None


def test_accents_match_in_either_form_and_keep_the_table_s(load):
    assert_same_dataset(load(unicodedata.normalize("NFD", EDGES), NODES), load(EDGES, NODES))


def test_both_forms_of_an_accent_are_one_node_without_a_table(load):
    dataset = load("source,target\nZoe\u0308,ann\nbob,Zo\u00eb\n")
    assert (dataset.ids.tolist(), dataset.edge_index.tolist()) == (
        ["Zoe\u0308", "ann", "bob"],
        [[0, 2], [1, 0]],
    )


@pytest.mark.parametrize("suffix, module", [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed(load, suffix, module):
    packed = module.compress(EDGES.encode())
    dataset = load(packed, NODES, name=f"pets.csv.{suffix}")
    assert dataset.name == "pets"
    assert_same_dataset(dataset, load(EDGES, NODES))
    with pytest.raises(DataError, match=rf"pets.csv.{suffix}: truncated"):
        load(packed[:-12], NODES, name=f"pets.csv.{suffix}")


def test_parquet(load, tmp_path):
    for name, text in (("edges", EDGES), ("nodes", NODES)):
        frame = pd.read_csv(io.StringIO(text), dtype={"id": str}, keep_default_na=False, na_values=[""])
        frame.set_axis([9, 4, 5, 1, 0][: len(frame)]).to_parquet(tmp_path / f"{name}.parquet")
    found = load_dataset(tmp_path / "edges.parquet", nodes=tmp_path / "nodes.parquet")
    assert_same_dataset(found, load(EDGES, NODES))
    with pytest.raises(DataError, match=r"cut.parquet: truncated"):
        load((tmp_path / "edges.parquet").read_bytes()[:-20], name="cut.parquet")


def test_parquet_with_an_index_of_ids_and_vectors(tmp_path):
    edges, nodes = tmp_path / "edges.parquet", tmp_path / "nodes.parquet"
    pd.DataFrame([[11, 10]]).to_parquet(edges)
    frame = pd.DataFrame({"label": [2.0, np.nan], "v": [[1, 2], [3, 4]], "on": [True, False]})
    frame.set_axis(pd.RangeIndex(10, 12, name="id")).to_parquet(nodes)
    dataset = load_dataset(edges, nodes=nodes)
    assert named_edges(dataset) == [("11", "10")]
    assert (dataset.class_names, dataset.y.tolist()) == (["2"], [0, -1])
    assert (dataset.feature_names, dataset.x.tolist()) == (["v[0]", "v[1]", "on"], [[1, 2, 1], [3, 4, 0]])
    pd.DataFrame({"id": [10, 11], "a": [1.0, None]}).to_parquet(nodes)
    assert load_dataset(edges, nodes=nodes).x.tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize(
    "cells, classes, y",
    [
        ("10 9 -1", ["9", "10"], [1, 0, -1]),
        ("-1 1 1", ["-1", "1"], [0, 1, 1]),
        ("1.0 nan 0.0", ["0", "1"], [1, -1, 0]),
        ("1 NA 2", ["1", "2"], [0, -1, 1]),
        ("TRUE false True", ["False", "True"], [1, 0, 1]),
        ("severe mild ?", ["mild", "severe"], [1, 0, -1]),
        ("a A b", ["A", "a", "b"], [1, 0, 2]),
    ],
)
def test_labels(load, cells, classes, y):
    dataset = load("0,1\n", "id,label\n" + "".join(f"{k},{cell}\n" for k, cell in enumerate(cells.split())))
    assert (dataset.class_names, dataset.y.tolist()) == (classes, y)


def test_another_label_column_keeps_the_usual_one_out_of_the_features(load):
    dataset = load("0,1\n", "id,label,Topic,a\n0,1,x,5\n1,0,y,6\n", label="topic")
    assert (dataset.class_names, dataset.feature_names) == (["x", "y"], ["a"])


def test_unlabelled_nodes_leave_their_split(load):
    assert load(EDGES, NODES.replace("Lee,,", "Lee,,train")).splits[0].train.tolist() == [0, 4]


def test_skipped_columns_are_neither_checked_nor_features(load):
    bad_split = NODES.replace("val", "later")
    assert load(EDGES, bad_split, skip=["split"]).y.tolist() == [1, 2, 1, -1, 0]
    dataset = load(EDGES, bad_split.replace("dog", "Cat"), skip=["label", "split"])
    assert (dataset.y, dataset.splits, dataset.feature_names) == (None, [], ["age", "income"])
    with pytest.raises(ValueError, match="skip must be"):
        load(EDGES, NODES, skip="label")


def test_only_the_wanted_features_are_read(load):
    dataset = load("0,1\n", "id,note,B,a\n0,fine,1,2\n1,,3,4\n", features=["a", "b"])
    assert (dataset.feature_names, dataset.x.tolist(), dataset.y) == (["a", "B"], [[2, 1], [4, 3]], None)


@pytest.mark.parametrize(
    "rows, x",
    [
        ("0;1.234;0,5\n1;7;1,5e1", [[1234, 0.5], [7, 15]]),
        ("0;1.234;0.5\n1;7;−2", [[1.234, 0.5], [7, -2]]),
        ("0;1,250;1 234,5\n1;TRUE;1.234.567", [[1.25, 1234.5], [1, 1234567]]),
    ],
)
def test_the_table_s_decimal_mark_settles_doubtful_numbers(load, rows, x):
    np.testing.assert_array_equal(load("0,1\n", "id;a;b\n" + rows).x, np.float32(x))


@pytest.mark.parametrize(
    "edges, message",
    [
        (EDGES + "\nNA,bob\n", r", line 7, column 'target': the id 'bob' is not in .*nodes.csv"),
        (EDGES + "07,NA\n", r", line 6, column 'source': the id '07' .* which has '007'"),
        ("8,9\n7,7\n", r", line 1, column 1: the id '8'"),
        ('source,target,note\n7,7,"a\nb"\n7,8,c\n', r", line 4, column 'target': the id '8'"),
        (EDGES + "NA", r", line 6: has 1 cell .* truncated"),
        (EDGES + "NA,", r", line 6, column 'target': the id is missing"),
        (EDGES + "NA,7,7\n", r", line 6: has 3 cells"),
        ("7 7\n7 7\n7\n", r", line 3: has 1 cell"),
        ("7\n7,7\n7,7\n", r", line 1: has 1 cell"),
        (EDGES + 'NA,"Ann\n7,7\n', r", line 6: a quote is never closed"),
        (EDGES + '"Ann', r", line 6: a quote is never closed"),
        ("# Nodes: 5 Edges: 3\n7 7\n", r", line 1: announces 3 edges, but there are 1"),
        ("date,a,b\nMonday,7,7\n", r": an edge list needs one column 'source' and one 'target'"),
        (EDGES.encode("cp1252"), r", line 3: is not UTF-8"),
        (EDGES.encode("utf-16"), r", line 1: is not UTF-8"),
        ("\n \n", r": is empty"),
        ("Nothing\n", r": has no edges"),
    ],
)
def test_faulty_edges(load, edges, message):
    with pytest.raises(DataError, match=r"edges\.csv" + message):
        load(edges, NODES)


@pytest.mark.parametrize(
    "edges, message",
    [
        ("ann,bob\ncy,di\n", "line 1: may be a header or an edge"),
        (EDGES + EDGES, "line 6: repeats the header"),
    ],
)
def test_no_header_passes_for_an_edge(load, edges, message):
    with pytest.raises(DataError, match=message):
        load(edges)


@pytest.mark.parametrize(
    "nodes, message",
    [
        (NODES + "\nNA,cat,,1,2\n", r", line 8, column 'id': the id 'NA' repeats that of line 3"),
        (NODES + ",cat,,1,2\n", r", line 7, column 'id': the id is missing"),
        (NODES.replace("45", "old"), r", line 3, column 'age': 'old' is not a number"),
        (NODES.replace("45", "inf"), r", line 3, column 'age': 'inf' is not"),
        (NODES.replace("45", "1e39"), r", line 3, column 'age': '1e39' is not"),
        (NODES[:-10], r", line 6: has 4 cells .* truncated"),
        (NODES.replace("0.25", "0,25"), r", line 3: has 6 cells"),
        (NODES.replace(",income", ""), r", line 2: has 5 cells where 4"),
        (NODES.replace(",age", ","), r": column 4 has values but no name"),
        (NODES.replace("age", "income"), r": 2 columns are named 'income'"),
        (NODES.replace("split", "Label"), r": more than one column is named 'label'"),
        (NODES.replace("val", "vaal"), r", line 3, column 'split': 'vaal' is not"),
        (NODES.replace("dog", "Cat"), r", line 3, column 'label': .* differ only in letter case"),
        (NODES.replace("dog", "cat."), r", line 3, column 'label': 'cat.' and 'cat' differ only"),
        (NODES.replace("dog", "NA"), r", line 3, column 'label': 'NA' may be a class or"),
        ("id,label\n0,1\n1,0\n2,-1\n", r", line 4, column 'label': '-1' may be a class or"),
        ("id,label\n" + "".join(f"{k},c{k}\n" for k in range(200)), r", column 'label': its 200 different"),
        ("id;a\n0;1,234\n", r", line 2, column 'a': '1,234' may be a fraction or thousands"),
        ("id;a\n0;1.234\n", r", line 2, column 'a': '1.234' may be a fraction or thousands"),
        (NODES.replace("id,", "who,"), r": has no header with a column 'id'"),
        ("id,label\n", r": has no rows"),
    ],
    ids=lambda value: value[-24:],
)
def test_faulty_nodes(load, nodes, message):
    with pytest.raises(DataError, match=r"nodes\.csv" + message):
        load("source,target\n", nodes)


def test_unknown_label_column(load):
    with pytest.raises(DataError, match=r"nodes.csv: has no column 'topic'; it has 'id', 'label'"):
        load(EDGES, NODES, label="topic")


@settings(max_examples=100)
@given(st.booleans(), st.integers(0, 130), st.integers(0, 130), st.text(',;"\n\r #.\t1é\0', max_size=3))
def test_any_damage_gives_a_data_set_or_one_line(load, in_nodes, start, length, insert):
    text = NODES if in_nodes else EDGES
    start %= len(text)
    damaged = text[:start] + insert + text[start + length :]
    try:
        dataset = load(EDGES, damaged) if in_nodes else load(damaged)
    except DataError as error:
        assert ".csv" in str(error) and "\n" not in str(error)
    else:
        assert dataset.edge_index.max(initial=-1) < dataset.num_nodes


@pytest.mark.parametrize(
    "start, unit, message",
    [
        ("", "a", "line 1: is longer than"),
        ("1,2\n" * 200, "a", "line 201: is longer than"),
        ("1,2\n" * 200 + '"', "1,2\n", "line 201: a quote is never closed"),
    ],
    ids=["first line", "later line", "open quote"],
)
def test_rows_past_the_limit(load, short_line_limit, start, unit, message):
    with pytest.raises(DataError, match=message):
        load(start + unit * 20_000)


def test_too_many_columns(load):
    with pytest.raises(DataError, match="line 1: has over 100000 columns"):
        load("1," * 100_000)


@pytest.mark.parametrize("header, form, start", [('"V1" "V2"\n', '"{}" {} {}\n', 1), ("", "{},{},{}\n", 0)])
@pytest.mark.parametrize("nodes", [None, "id\n" + "\n".join("0123456789")])
def test_unnamed_row_numbers_are_not_taken_for_sources(load, header, form, start, nodes):
    pairs = [(3, 1), (4, 1), (5, 9), (2, 6), (5, 3), (5, 8)]
    rows = "".join(form.format(number, *pair) for number, pair in enumerate(pairs, start))
    with pytest.raises(DataError, match=f"line {start + 1}: the first column may be row numbers"):
        load(header + rows, nodes)
    named = load(form.format("row", "source", "target") + rows, nodes)
    assert named_edges(named) == [(str(source), str(target)) for source, target in pairs]
    for weights in ([1] * 6, [0.5, 1.5] * 3):
        path = "".join(form.format(k, k + 1, weight) for k, weight in enumerate(weights))
        assert load(path, nodes).edge_index.tolist() == [[0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 6]]


def test_both_forms_of_an_accent_are_one_class(load):
    dataset = load("source,target\n1,2\n", "id,label\n1,caf\u00e9\n2,cafe\u0301\n3,tea\n")
    assert (dataset.y.tolist(), dataset.class_names) == ([0, 0, 1], ["caf\u00e9", "tea"])
