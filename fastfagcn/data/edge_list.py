"""Reads an edge list from delimited text or Parquet."""

import re
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastfagcn.data.arrays import WEIGHT_ADVICE, as_weights, unusable_weights
from fastfagcn.data.dataset import MAX_COUNT, Dataset
from fastfagcn.data.delimited import DelimitedFile, comment_rows
from fastfagcn.data.edge_ids import EdgeIds, fit_nodes
from fastfagcn.data.edge_layout import Ends, Layout, choose_ends, column_of, find_layout
from fastfagcn.data.errors import DataError, shown, some_of
from fastfagcn.data.ids import Nodes, as_integers, look_up, stored_ids
from fastfagcn.data.numeric import read_numbers
from fastfagcn.data.options import ReadOptions
from fastfagcn.data.table import Table, encode, first, is_parquet, read_parquet
from fastfagcn.data.text_file import read_text_bytes, uncompressed_name

_SNAP_COUNTS = re.compile(r"#\s*Nodes:\s*\d+\s+Edges:\s*(\d{1,18})")
# NetworkX ends each line with a dictionary, as in `4 5 {'weight': 2}`.
_ATTRIBUTES = re.compile(rb"^([^{\n]*([ \t,;]))\{(?:'.*)?\}(?=\r?$)", re.MULTILINE)
_WEIGHT_ATTRIBUTE = re.compile(rb"'weight': (?:np\.\w+\()?([^,)}\s]+)")


def read_edge_list(path: Path, options: ReadOptions, nodes: Nodes | None) -> Dataset:
    """The nodes are those of the node table, and then any others that the edges name."""
    if is_parquet(path):
        table, layout = read_parquet(path), None
        ends = choose_ends(path, table.names, options)
    else:
        table, layout = _read_text(path, nodes, options)
        ends = layout.ends
    if len(table) > MAX_COUNT:
        raise DataError(f"{path}: has {len(table)} edges, over the limit of {MAX_COUNT}")
    pa.default_memory_pool().release_unused()  # Arrow would keep the parser's buffers.
    codes, texts = _encode_ends(table, ends)
    numbers, ids = fit_nodes(EdgeIds(table, ends, codes, texts), nodes, options)
    if layout is not None and len(table) and (nodes is None or len(ids) > len(nodes.ids)):
        _check_no_header_among_edges(table, layout, codes, texts)
    graph = Dataset(uncompressed_name(path).stem, numbers[codes], len(ids), ids=stored_ids(ids))
    _add_weights(graph, table, ends, options)
    return graph


def _add_weights(graph: Dataset, table: Table, ends: Ends, options: ReadOptions) -> None:
    """Read the weights, if there are any, and note the part that each column plays."""
    names = [name or str(place) for place, name in enumerate(table.names, 1)]
    note, column = f"edges: from {shown(names[ends.source])} to {shown(names[ends.target])}", None
    if options.reads_weights and options.weight:
        column = column_of(table.path, table.names, options.weight)
    elif options.reads_weights:
        column = table.find(["weight", "weights", "edgeweight"])
    if column is not None:
        if column in ends:
            raise DataError(f"{table.path}: {shown(names[column])} cannot be both one of --ends and --weight")
        weights = read_numbers(table, [column], WEIGHT_ADVICE)[column]
        if (row := first(unusable_weights(weights))) is not None:
            raise table.error(row, column, f"holds {shown(table.text(column)[row])}; {WEIGHT_ADVICE}")
        graph.edge_weight = as_weights(str(table.path), weights, len(table))
        note += f", weight {shown(names[column])}"
    if rest := [name for k, name in enumerate(names) if k not in (*ends, column)]:
        note += f"; left out {some_of(rest)}" + " (--weight names a column of weights)" * (column is None)
    graph.notes.append(note)


def _read_text(path: Path, nodes: Nodes | None, options: ReadOptions) -> tuple[Table, Layout]:
    content = read_text_bytes(path)
    if attributes := _ATTRIBUTES.match(content):
        file = DelimitedFile(path, _ATTRIBUTES.sub(_with_plain_weight, content))
        layout = Layout(attributes[2].decode(), 1, ["source", "target", "weight"])
    else:
        file = DelimitedFile(path, content)
        layout = find_layout(file, nodes, options)
    # In a file without a header, a row need only reach the last column that the options name by its place.
    places = [*(options.ends or ()), *filter(str.isdecimal, [options.weight or ""])]
    needed = max(map(int, places)) if options.ends and not any(layout.names) else None
    table = file.read(layout.delimiter, layout.line, layout.names, needed)
    if layout.guessed_line:
        header = pa.array([layout.names[end] for end in layout.ends], pa.large_string())
        # A name that is also an end of another edge is an id. Both names in one row repeat the header.
        if pc.any(pc.xor(*(pc.is_in(table.columns[end], header) for end in layout.ends))).as_py():
            layout = Layout(layout.delimiter, layout.guessed_line, [""] * len(layout.names), layout.ends)
            table = file.read(layout.delimiter, layout.line, layout.names)
    # A comment may have as many cells as an edge, and an id in the node table may look like a comment.
    for column in {0, layout.ends.source}:
        comments = comment_rows(table.columns[column])
        if len(comments) and nodes is not None:
            comments = comments[look_up(table.columns[column].take(comments).combine_chunks(), nodes.ids) < 0]
        table = table.without(comments)
    for line, text in enumerate(file.first_lines[: layout.line - 1], 1):
        # A surplus is no fault: some SNAP files count an edge once and list it in both directions.
        if (counts := _SNAP_COUNTS.match(text)) and len(table) < int(counts[1]):
            raise DataError(
                f"{path}, line {line}: announces {counts[1]} edges, but there are {len(table)}; "
                "the file is truncated, or that line is out of date"
            )
    return table, layout


def _with_plain_weight(line: re.Match[bytes]) -> bytes:
    weight = _WEIGHT_ATTRIBUTE.search(line[0])
    return line[1] + (weight[1] if weight else b"1")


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
    """Whether the nodes will be numbered by their ids' values, so that the file's order can be forgotten.

    That is sure only for integers of up to 18 digits.
    """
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
            f"{shown(layout.delimiter.join(['source', 'target']))}, or give a table of all nodes"
        )
    if not layout.names[layout.ends.source].isdigit():
        header = [[texts.index(layout.names[column]).as_py()] for column in layout.ends]
        if (row := first((codes == header).all(axis=0))) is not None:
            raise DataError(f"{table.path}, {table.place(row)}: repeats the header")
