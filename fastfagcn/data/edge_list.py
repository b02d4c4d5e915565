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
    as_integers,
    encode,
    look_up,
    near_miss,
    number_nodes,
    plain_spelling,
    stored_ids,
)
from fastfagcn.data.node_table import Nodes
from fastfagcn.data.regular_edges import read_regular_edges
from fastfagcn.data.table import Table, holds_any, is_blank, is_parquet, matches, read_parquet

_SNAP_COUNTS = re.compile(r"#\s*Nodes:\s*\d+\s+Edges:\s*(\d{1,18})")


def read_edge_list(path: Path, nodes: Nodes | None) -> Dataset:
    """Without `nodes`, the nodes are the ids that the edges name."""
    if is_parquet(path):
        table, layout = read_parquet(path), None
        ends = header_ends(str(path), table.names)
        coded = encode(table, ends)
    else:
        table, coded, layout = _read_text(path, None if nodes is None else nodes.ids)
        ends = layout.ends
    if len(table) > MAX_COUNT:
        raise DataError(f"{path}: has {len(table)} edges, over the limit of {MAX_COUNT}")
    if cell := coded.first_cell(is_blank(coded.texts)):
        raise table.error(cell[0], ends[cell[1]], "the id is missing; the file may be truncated")

    name = plain_name(path).stem
    if nodes is None:
        numbers, ids = number_nodes(_from_floats(coded.texts), distinct=coded.distinct)
        if layout is not None:
            _check_no_header_among_edges(table, coded, layout)
        return Dataset(name, coded.recode(numbers), len(ids), ids=stored_ids(ids))
    numbers = look_up(coded.texts, nodes.ids)
    if cell := coded.first_cell(numbers < 0):
        row, end, text = cell
        problem = f"the id {shown(text)} is not in {nodes.path}{near_miss(text, nodes.ids)}"
        raise table.error(row, ends[end], problem)
    return nodes.with_edges(name, coded.recode(numbers))


def _read_text(path: Path, ids: pa.Array | None) -> tuple[Table, Coded, Layout]:
    file = DelimitedFile(path)
    layout = find_layout(file, ids)
    regular = read_regular_edges(file, layout, ids)
    if regular is not None and not len(_comment_rows(regular[0], ids)):
        coded, lines = regular
        # The cells are not kept: this table only names places.
        table = Table(path, layout.names, [], lines, layout.delimiter)
    else:
        table = file.read(layout.delimiter, layout.line, layout.names)
        coded = encode(table, layout.ends)
        if len(comments := _comment_rows(coded, ids)):
            table = table.without(comments)
            coded = encode(table, layout.ends)
    for line, text in enumerate(file.first_lines[: layout.line - 1], 1):
        # Some SNAP files count an edge that is listed in both directions once, so only a shortfall tells.
        if (counts := _SNAP_COUNTS.match(text)) and len(table) < int(counts[1]):
            raise DataError(
                f"{path}, line {line}: announces {counts[1]} edges, but there are {len(table)}; "
                "the file is truncated, or that line is out of date"
            )
    return table, coded, layout


def _from_floats(texts: pa.Array) -> pa.Array:
    """Integer ids that were saved as floats, as `numpy.savetxt` does, become integers again."""
    if holds_any(texts, b".+") and as_integers(plain_spelling(texts[:100])) is not None:
        plain = plain_spelling(texts)
        return texts if as_integers(plain) is None else plain
    return texts


def _comment_rows(coded: Coded, ids: pa.Array | None) -> np.ndarray:
    """Comments that happen to have as many cells as an edge."""
    if not holds_any(coded.texts, b"#%"):
        return np.empty(0, np.int64)
    is_comment = matches(coded.texts, COMMENT)
    if is_comment.any() and ids is not None:
        is_comment[is_comment] = look_up(coded.texts.filter(is_comment), ids) < 0
    return np.flatnonzero(is_comment[coded.codes[0]])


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
            for row in np.flatnonzero(source[coded.codes[0]] & target[coded.codes[1]])[:1]:
                raise DataError(f"{table.path}, {table.place(row)}: repeats the header")
