"""Edge lists beyond the rows that decide their layout, and beyond one of the parser's blocks."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastfagcn.data import DataError, load_dataset
from fastfagcn.data.writing import write_table
from tests.data.compare import named_edges

INTEGERS = st.integers(0, 12).map(str) | st.integers(0, 99_999).map(str) | st.just("99999999")
TEXTS = st.text("ab01é:-", min_size=1, max_size=20).map("x".__add__) | st.text(
    "0123456789:/", min_size=1, max_size=10
)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(INTEGERS, INTEGERS), min_size=1) | st.lists(st.tuples(TEXTS, TEXTS), min_size=1),
    st.sampled_from(["{},{}", '"{}","{}"', "{}\t{}\t0.5", "{} {}"]),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
)
def test_any_ids_come_back_as_written(load, pairs, form, newline, ends_in_newline):
    text = newline.join(form.format(*pair) for pair in [("source", "target"), *pairs])
    dataset = load(text + newline * ends_in_newline)
    assert named_edges(dataset) == pairs
    assert dataset.num_nodes == len({end for pair in pairs for end in pair})


FILLERS = ["", "  ", "{}", "# part 2", "# part{}two", "% é", "#", "#end"]


@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)) | st.sampled_from(FILLERS), max_size=30),
    st.sampled_from(["", "user", "#tag"]),
    st.sampled_from(",\t "),
    st.sampled_from(["\n", "\r\n"]),
)
def test_blank_lines_and_comments_are_skipped_and_counted(load, rows, prefix, delimiter, newline):
    rows = [(0, 1)] * 40 + rows
    rows = [row if isinstance(row, str) else tuple(f"{prefix}{end}" for end in row) for row in rows]
    lines = [row.format(delimiter) if isinstance(row, str) else delimiter.join(row) for row in rows]
    text = newline.join([f"source{delimiter}target", *lines, ""])
    nodes = "id,size\n" + "".join(f"{prefix}{number},1\n" for number in range(10))
    assert named_edges(load(text, nodes)) == [row for row in rows if isinstance(row, tuple)]
    with pytest.raises(DataError, match=f"line {len(lines) + 2}, column 'target'"):
        load(f"{text}{prefix}0{delimiter}{prefix}77{newline * 2}# end{newline}", nodes)


def test_a_comment_must_be_text_too(load):
    with pytest.raises(DataError, match="line 202: is not UTF-8"):
        load(b"source,target\n" + b"1,2\n" * 200 + b"# caf\xe9\n2,3\n")


@pytest.mark.parametrize("prefix", ["", "user_"])
def test_many_blocks(load, short_line_limit, prefix):
    rng = np.random.default_rng(0)
    ids = [f"{prefix}{3 * number}" for number in rng.permutation(5000)]
    ends = rng.integers(len(ids), size=(2, 20_000))
    text = "source,target\n" + "".join(f"{ids[source]},{ids[target]}\n" for source, target in ends.T)
    nodes = "id\n" + "\n".join(ids)
    np.testing.assert_array_equal(load(text, nodes).edge_index, ends)
    in_order = list(dict.fromkeys(ids[end] for end in ends.T.ravel()))
    assert load(text).ids.tolist() == (in_order if prefix else sorted(in_order, key=int))
    for last, message in [(f"{ids[0]},1\n", "line 20002, column 'target'"), ("1", "line 20002: has 1 cell")]:
        with pytest.raises(DataError, match=message):
            load(text + last, nodes)
    with pytest.raises(DataError, match="line 20002: is not UTF-8"):
        load(text.encode() + b"\xe9,1\n")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_ragged_rows_keep_their_order_and_lines(load, short_line_limit, newline):
    forms = ["{},{},", "{},{},,,", '{},{},"a,b"', "# a, b, c, d" + newline + "{},{},x"]
    pairs = [(str(k), str(k + 1)) for k in range(3000)]
    rows = [forms[k % 4].format(*pair) for k, pair in enumerate(pairs)]
    text = newline.join(["source,target,note", *rows, ""])
    assert named_edges(load(text)) == pairs
    with pytest.raises(DataError, match="line 3752: has 2 cells"):
        load(text + "1,2" + newline + "3" + newline)


def test_a_comment_is_skipped_whichever_column_holds_the_sources(load):
    assert named_edges(load("day,source,target\n1,a,b\n# one, two, three\n2,b,c\n")) == [
        ("a", "b"),
        ("b", "c"),
    ]


def test_a_header_alone_is_a_graph_without_edges(load):
    for text in ("source,target", "source target\n"):
        assert load(text, "id\na\n").edge_index.shape == load(text).edge_index.shape == (2, 0)


def test_quotes_may_first_appear_far_down_between_spaces(load):
    assert load("source target\n" + "a b\n" * 200 + '"b" a\n').ids.tolist() == ["a", "b"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_line_breaks_in_quoted_cells_are_counted(load, newline):
    with pytest.raises(DataError, match="line 4: has 1 cell"):
        load('source,target,note\n1,2,"a\nb"\n3\n4,5,c\n'.replace("\n", newline))


@pytest.mark.parametrize("odd", ["007", "+7", "0x7", "-0", "9" * 20])
def test_one_id_far_down_that_is_no_plain_integer_makes_all_text(load, short_line_limit, odd):
    dataset = load("source,target\n" + "7,0\n3,7\n" * 3000 + f"0,{odd}\n")
    assert dataset.ids.tolist() == ["7", "0", "3", odd]
    assert dataset.edge_index[:, -3:].tolist() == [[0, 2, 1], [1, 0, 3]]


@pytest.mark.parametrize("prefix", ["", "user"])
def test_the_first_unknown_id_in_the_file_is_named(load, prefix):
    edges = f"source,target\n{prefix}1,{prefix}2\n{prefix}2,{prefix}9\n{prefix}8,{prefix}1\n"
    with pytest.raises(DataError, match=f"line 3, column 'target': the id '{prefix}9'"):
        load(edges, f"id\n{prefix}1\n{prefix}2\n")


@pytest.mark.parametrize("ids", [[], [2, 0], [5, -3], [2**50, 7]])
def test_integer_ids_are_numbered_in_order(tmp_path, ids):
    write_table(pd.DataFrame({"source": ids, "target": ids[::-1]}, dtype=int), tmp_path / "edges.parquet")
    dataset = load_dataset(tmp_path / "edges.parquet")
    assert dataset.edge_index.tolist() == ([[1, 0], [0, 1]] if ids else [[], []])
    assert named_edges(dataset) == [(str(a), str(b)) for a, b in zip(ids, ids[::-1], strict=True)]


def test_ids_of_19_digits_keep_the_order_that_saved_runs_rely_on(load):
    dataset = load("source,target\n" + "5,3\n" * 200 + f"{2**62},1\n")
    assert dataset.ids.tolist() == ["5", "3", str(2**62), "1"]
