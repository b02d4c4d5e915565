import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastfagcn.data import DataError, regular_edges
from fastfagcn.data.delimited import DelimitedFile
from fastfagcn.data.id_table import IdTable, factorize
from tests.data.compare import named_edges

INTEGERS = st.integers(0, 12).map(str) | st.integers(0, 99_999).map(str) | st.just("99999999")
TEXTS = st.text("ab01é:-", min_size=1, max_size=20).map("x".__add__) | st.text(
    "0123456789:/", min_size=1, max_size=10
)


@pytest.fixture
def only_regular(monkeypatch):
    monkeypatch.setattr(regular_edges, "_BLOCK_BYTES", 32)
    read = DelimitedFile.read

    def read_only_nodes(file, *arguments):
        assert file.path.stem == "nodes", "the edges went to the general reader"
        return read(file, *arguments)

    monkeypatch.setattr(DelimitedFile, "read", read_only_nodes)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(INTEGERS, INTEGERS), min_size=1) | st.lists(st.tuples(TEXTS, TEXTS), min_size=1),
    st.sampled_from(["{},{}", '"{}","{}"', "{}\t{}\t0.5", "{} {}"]),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
)
def test_regular_files_take_the_fast_way(load, only_regular, pairs, form, newline, ends_in_newline):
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
def test_blank_lines_and_comments_keep_the_fast_way(load, only_regular, rows, prefix, delimiter, newline):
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
@pytest.mark.parametrize("threads", [1, 3])
def test_many_blocks(load, monkeypatch, prefix, threads):
    monkeypatch.setattr(regular_edges, "_BLOCK_BYTES", 2048)
    monkeypatch.setattr(pa, "cpu_count", lambda: threads)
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


@given(st.lists(st.text("ab\0é", max_size=3) | st.text("ab", max_size=140)))
def test_factorize(texts):
    numbers = {}
    expected = [numbers.setdefault(text, len(numbers)) for text in texts]
    assert factorize(pa.array(["skipped", *texts], pa.string())[1:]).tolist() == expected


def test_a_table_grows_in_length_and_width():
    table, numbers = IdTable(), {}
    for width in (1, 9, 3, 30):
        texts = [str(number % 700).zfill(width) for number in range(0, 9000, 3)]
        expected = [numbers.setdefault(text, len(numbers)) for text in texts]
        assert table.add_texts(pa.array(texts)).tolist() == expected
    assert table.texts().cast(pa.string()).to_pylist() == list(numbers)
