"""Reads an edge list from delimited text or Parquet."""

import re
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fastfagcn.data.dataset import MAX_COUNT, Dataset
from fastfagcn.data.delimited import DelimitedFile, comment_rows
from fastfagcn.data.edge_layout import Ends, Layout, find_layout, header_ends
from fastfagcn.data.errors import DataError, shown
from fastfagcn.data.ids import as_integers, look_up, near_miss, nodes_from_edges, stored_ids
from fastfagcn.data.node_table import Nodes
from fastfagcn.data.table import Table, encode, first, is_blank, is_parquet, read_parquet
from fastfagcn.data.text_file import uncompressed_name

_SNAP_COUNTS = re.compile(r"#\s*Nodes:\s*\d+\s+Edges:\s*(\d{1,18})")


def read_edge_list(path: Path, nodes: Nodes | None) -> Dataset:
    """Without `nodes`, the nodes are the ids that the edges name."""
    if is_parquet(path):
        table, layout = read_parquet(path), None
        ends = header_ends(str(path), table.names)
    else:
        table, layout = _read_text(path, None if nodes is None else nodes.ids)
        ends = layout.ends
    if len(table) > MAX_COUNT:
        raise DataError(f"{path}: has {len(table)} edges, over the limit of {MAX_COUNT}")
    pa.default_memory_pool().release_unused()  # Arrow would keep the parser's buffers.
    codes, texts = _encode_ends(table, ends)

    def refuse(is_faulty: np.ndarray, describe: Callable[[str], str]) -> None:
        """Name the first cell that holds one of the faulty `texts`."""
        if is_faulty.any():
            row, end = np.unravel_index(is_faulty[codes.T].argmax(), codes.T.shape)
            raise table.error(int(row), ends[end], describe(texts[codes[end, row]].as_py()))

    refuse(is_blank(texts), lambda _: "the id is missing; the file may be truncated")
    name = uncompressed_name(path).stem
    if nodes is None:
        if layout is not None:
            _check_no_header_among_edges(table, layout, codes, texts)
        numbers, ids = nodes_from_edges(texts)
        return Dataset(name, numbers[codes], len(ids), ids=stored_ids(ids))
    numbers = look_up(texts, nodes.ids)
    refuse(
        numbers < 0, lambda text: f"the id {shown(text)} is not in {nodes.path}{near_miss(text, nodes.ids)}"
    )
    return nodes.with_edges(name, numbers[codes])


def _read_text(path: Path, ids: pa.Array | None) -> tuple[Table, Layout]:
    file = DelimitedFile(path)
    layout = find_layout(file, ids)
    table = file.read(layout.delimiter, layout.line, layout.names)
    # A comment may have as many cells as an edge, and an id in the node table may look like a comment.
    for column in {0, layout.ends.source}:
        comments = comment_rows(table.columns[column])
        if len(comments) and ids is not None:
            comments = comments[look_up(table.columns[column].take(comments).combine_chunks(), ids) < 0]
        table = table.without(comments)
    for line, text in enumerate(file.first_lines[: layout.line - 1], 1):
        # A surplus is no fault: some SNAP files count an edge once and list it in both directions.
        if (counts := _SNAP_COUNTS.match(text)) and len(table) < int(counts[1]):
            raise DataError(
                f"{path}, line {line}: announces {counts[1]} edges, but there are {len(table)}; "
                "the file is truncated, or that line is out of date"
            )
    return table, layout


def _encode_ends(table: Table, ends: Ends) -> tuple[np.ndarray, pa.Array]:
    """`(2, E)` positions in the distinct ids, and those ids: if not all integers, in the file's order."""
    blocks = [block for column in ends for block in table.text(column).chunks]
    numbers: list[Any] = list(takewhile(_will_be_sorted, map(as_integers, blocks)))
    if len(numbers) == len(blocks):
        return _encode_integers(numbers)
    codes, ids = encode(pa.chunked_array(blocks))
    codes = codes.reshape(2, -1)
    # The sources were encoded before the targets, but the file goes row by row.
    first_cell = np.full(len(ids), codes.size)
    for end in range(2):
        np.minimum.at(first_cell, codes[end], np.arange(end, codes.size, 2))
    order = first_cell.argsort()
    return order.argsort().astype(np.int32)[codes], ids.take(order)


def _will_be_sorted(numbers: np.ndarray | None) -> bool:
    """Whether the ids' order of appearance is of no use. Those of 19 digits may be kept in that order."""
    return numbers is not None and -(10**18) < numbers.min(initial=0) <= numbers.max(initial=0) < 10**18


def _encode_integers(blocks: list[np.ndarray]) -> tuple[np.ndarray, pa.Array]:
    count = sum(map(len, blocks))
    if count and all(((block >= 0) & (block < count)).all() for block in blocks):
        # Small integers index a table, which is much faster than hashing them.
        is_used = np.zeros(count, bool)
        for block in blocks:
            is_used[block] = True
        ids = np.flatnonzero(is_used)
        positions = is_used[: ids[-1] + 1].cumsum(dtype=np.int32) - 1
        codes = np.concatenate([positions[block] for block in blocks])
    else:
        codes, ids = encode(pa.chunked_array(blocks, pa.int64()))
    return codes.reshape(2, -1), pa.array(ids).cast(pa.large_string())


def _check_no_header_among_edges(table: Table, layout: Layout, codes: np.ndarray, texts: pa.Array) -> None:
    """Without a node table, a header taken for an edge would pass as two more nodes."""
    if layout.may_start_with_header and len(table) > 1 and not np.isin(codes[:, 1:], codes[:, 0]).any():
        raise DataError(
            f"{table.path}, {table.place(0)}: may be a header or an edge; begin the file with the header "
            f"{shown(layout.delimiter.join(['source', 'target']))}, or give a node table"
        )
    if not layout.names[layout.ends.source].isdigit():
        header = [[texts.index(layout.names[column]).as_py()] for column in layout.ends]
        if (row := first((codes == header).all(axis=0))) is not None:
            raise DataError(f"{table.path}, {table.place(row)}: repeats the header")
