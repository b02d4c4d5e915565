"""Reads an edge list from delimited text or Parquet."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa

from fastfagcn.data.dataset import MAX_COUNT, Dataset
from fastfagcn.data.delimited import COMMENT, DelimitedFile
from fastfagcn.data.edge_layout import Ends, Layout, find_layout, header_ends
from fastfagcn.data.errors import DataError, shown
from fastfagcn.data.ids import look_up, near_miss, nodes_from_edges, stored_ids
from fastfagcn.data.node_table import Nodes
from fastfagcn.data.table import Table, first, is_blank, is_parquet, matches, read_parquet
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
    codes, texts = _encode_ends(table, ends)
    for row, end in np.argwhere(is_blank(texts)[codes])[:1]:
        raise table.error(row, ends[end], "the id is missing; the file may be truncated")

    name = uncompressed_name(path).stem
    if nodes is None:
        if layout is not None:
            _check_no_header_among_edges(table, layout, codes, texts)
        numbers, ids = nodes_from_edges(texts)
        return Dataset(name, numbers[codes].T.copy(), len(ids), ids=stored_ids(ids))
    edges = look_up(texts, nodes.ids)[codes]
    for row, end in np.argwhere(edges < 0)[:1]:
        text = texts[codes[row, end]].as_py()
        problem = f"the id {shown(text)} is not in {nodes.path}{near_miss(text, nodes.ids)}"
        raise table.error(row, ends[end], problem)
    return nodes.with_edges(name, edges.T.copy())


def _read_text(path: Path, ids: pa.Array | None) -> tuple[Table, Layout]:
    file = DelimitedFile(path)
    layout = find_layout(file, ids)
    table = file.read(layout.delimiter, layout.line, layout.names)
    # A comment may have as many cells as an edge, and an id in the node table may look like a comment.
    for column in {0, layout.ends.source}:
        comments = np.flatnonzero(matches(table.columns[column], COMMENT))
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
    """`(E, 2)` positions in the distinct ids, and those ids in order of appearance, row by row."""
    batches = pa.table([table.text(column) for column in ends], Ends._fields).to_batches(1 << 20)
    alternating = [
        pa.concat_arrays(batch.columns).take(np.arange(2 * len(batch)).reshape(2, -1).T.ravel())
        for batch in batches
    ]
    coded = pa.chunked_array(alternating, pa.large_string()).dictionary_encode().combine_chunks()
    return np.asarray(coded.indices).reshape(-1, 2), coded.dictionary


def _check_no_header_among_edges(table: Table, layout: Layout, codes: np.ndarray, texts: pa.Array) -> None:
    """Without a node table, a header taken for an edge would pass as two more nodes."""
    if layout.may_start_with_header and len(table) > 1 and not np.isin(codes[1:], codes[0]).any():
        raise DataError(
            f"{table.path}, {table.place(0)}: may be a header or an edge; begin the file with the header "
            f"{shown(layout.delimiter.join(['source', 'target']))}, or give a node table"
        )
    if not layout.names[layout.ends.source].isdigit():
        header = [texts.index(layout.names[column]).as_py() for column in layout.ends]
        if (row := first((codes == header).all(axis=1))) is not None:
            raise DataError(f"{table.path}, {table.place(row)}: repeats the header")
