import csv

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastfagcn.data import DataError, load_dataset
from fastfagcn.data.writing import write_table
from tests.data.compare import named_edges

IDS = st.lists(
    st.text("=+-@'\",;\t\n 07aé", min_size=1, max_size=5).map(str.strip).filter(bool), min_size=1, unique=True
)


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    ids = ["=1+1", "+1", "-1+1", "@a", "\t=a", "'=a", "-5", "-0.5", "a=b", "a;=b"]
    frame = pd.DataFrame({"id": ids, "=class": pd.Categorical(["@x"] * len(ids)), "score": -0.25})
    write_table(frame, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "'=class", "score"]
    assert rows == [[text, "'@x", "-0.25"] for text in [*("'" + text for text in ids[:6]), *ids[6:]]]
    assert '"a;=b"' in (tmp_path / "out.csv").read_text()


def test_plain_tables_have_no_quotes(tmp_path):
    write_table(pd.DataFrame({"id": ["a b", None], "n": [1, 2], "same": [True, None]}), tmp_path / "out.tsv")
    assert (tmp_path / "out.tsv").read_text() == "id\tn\tsame\na b\t1\ttrue\n\t2\t\n"


@settings(max_examples=60)
@given(IDS, st.sampled_from(["csv", "tsv", "parquet"]))
def test_ids_come_back(tmp_path, ids, suffix):
    nodes, edges = tmp_path / f"nodes.{suffix}", tmp_path / f"edges.{suffix}"
    write_table(pd.DataFrame({"id": ids, "score": -1.5}), nodes)
    write_table(pd.DataFrame({"source": ids, "target": ids[::-1]}), edges)
    for dataset in (load_dataset(edges, nodes=nodes), load_dataset(edges)):
        assert named_edges(dataset) == list(zip(ids, ids[::-1], strict=True))


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("disk full")

    (tmp_path / "out.csv").write_text("old")
    monkeypatch.setattr("pyarrow.csv.write_csv", fail)
    with pytest.raises(OSError, match="disk full"):
        write_table(pd.DataFrame({"id": [1]}), tmp_path / "out.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_unknown_suffix(tmp_path):
    with pytest.raises(DataError, match=r"out.xlsx: .* must end in .csv"):
        write_table(pd.DataFrame({"id": [1]}), tmp_path / "out.xlsx")
