"""Reads an edge list from delimited text or Parquet."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastfagcn.data.dataset import MAX_COUNT, Dataset
from fastfagcn.data.delimited import COMMENT, DelimitedFile, plain_name
from fastfagcn.data.edge_layout import Layout, find_layout, header_ends
from fastfagcn.data.errors import DataError, shown
from fastfagcn.data.ids import (
    Coded,
    all_integers,
    encode,
    look_up,
    near_miss,
    number_nodes,
    plain_spelling,
    stored_ids,
)
from fastfagcn.data.node_table import Nodes
from fastfagcn.data.table import Table, is_blank, is_parquet, matches, read_parquet

_SNAP_COUNTS = re.compile(r"#\s*Nodes:\s*\d+\s+Edges:\s*(\d{1,18})")


def read_edge_list(path: Path, nodes: Nodes | None) -> Dataset:
    """Without `nodes`, the nodes are the ids that the edges name."""
    ids = None if nodes is None else nodes.ids
    table, ends, layout = _read_table(path, ids)
    if len(table) > MAX_COUNT:
        raise DataError(f"{path}: has {len(table)} edges, over the limit of {MAX_COUNT}")
    coded = encode(table, ends)
    if layout is not None and len(comments := _comment_rows(coded, ids)):
        table = table.without(comments)
        coded = encode(table, ends)
    if cell := coded.first_cell(is_blank(coded.texts)):
        raise table.error(cell[0], ends[cell[1]], "the id is missing; the file may be truncated")

    name = plain_name(path).stem
    if nodes is None:
        numbers, ids = number_nodes(_as_integers(coded.texts))
        if layout is not None:
            _check_no_header_among_edges(table, coded, layout)
        return Dataset(name, coded.spread(numbers), len(ids), ids=stored_ids(ids))
    numbers = look_up(coded.texts, nodes.ids)
    if cell := coded.first_cell(numbers < 0):
        row, end, text = cell
        problem = f"the id {shown(text)} is not in {nodes.path}{near_miss(text, nodes.ids)}"
        raise table.error(row, ends[end], problem)
    return nodes.with_edges(name, coded.spread(numbers))


def _read_table(path: Path, ids: pa.Array | None) -> tuple[Table, tuple[int, int], Layout | None]:
    if is_parquet(path):
        table = read_parquet(path)
        return table, header_ends(str(path), table.names), None
    file = DelimitedFile(path)
    layout = find_layout(file, ids)
    table = file.read(layout.delimiter, layout.line, layout.names)
    for line, text in enumerate(file.first_lines[: layout.line - 1], 1):
        # Some SNAP files count an edge that is listed in both directions once, so only a shortfall tells.
        if (counts := _SNAP_COUNTS.match(text)) and len(table) < int(counts[1]):
            raise DataError(
                f"{path}, line {line}: announces {counts[1]} edges, but there are {len(table)}; "
                "the file is truncated, or that line is out of date"
            )
    return table, layout.ends, layout


def _as_integers(texts: pa.Array) -> pa.Array:
    """Ids that were all saved as floats, as `numpy.savetxt` does, become the integers they stand for."""
    if all_integers(plain_spelling(texts[:100])) and all_integers(plain := plain_spelling(texts)):
        return plain
    return texts


def _comment_rows(coded: Coded, ids: pa.Array | None) -> np.ndarray:
    """Comments that happen to have as many cells as an edge."""
    is_comment = matches(coded.texts, COMMENT)
    if is_comment.any() and ids is not None:
        is_comment[is_comment] = look_up(coded.texts.filter(is_comment), ids) < 0
    return np.flatnonzero(coded.spread(is_comment)[0]) if is_comment.any() else np.empty(0, np.int64)


def _check_no_header_among_edges(table: Table, coded: Coded, layout: Layout) -> None:
    """Without a node table, a header taken for an edge would pass as two more nodes."""
    if not layout.certain and len(table) > 1 and not np.isin(coded.codes[:, 1:], coded.codes[:, 0]).any():
        raise DataError(
            f"{table.path}, {table.place(0)}: may be a header or an edge; begin the file with the header "
            f"{shown(layout.delimiter.join(['source', 'target']))}, or give a node table"
        )
    if layout.has_header:
        source, target = (np.asarray(pc.equal(coded.texts, layout.names[end]), bool) for end in layout.ends)
        if source.any() and target.any() and not layout.names[layout.ends[0]].isdigit():
            for row in np.flatnonzero(coded.spread(source)[0] & coded.spread(target)[1])[:1]:
                raise DataError(f"{table.path}, {table.place(row)}: repeats the header")
