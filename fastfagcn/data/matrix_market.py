"""Reads an adjacency matrix in Matrix Market format."""

import io
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import scipy.io
from scipy import sparse

from fastfagcn.data.arrays import WEIGHT_ADVICE, as_count, unusable_weights
from fastfagcn.data.dataset import Dataset
from fastfagcn.data.errors import DataError, reading
from fastfagcn.data.ids import Nodes, look_up, stored_ids
from fastfagcn.data.npz import graph_of_adjacency
from fastfagcn.data.options import ReadOptions
from fastfagcn.data.table import first
from fastfagcn.data.text_file import MAX_LINE_BYTES, line_at, read_text_bytes, uncompressed_name


def read_matrix_market(path: Path, options: ReadOptions, nodes: Nodes | None) -> Dataset:
    """Entry (i, j) is an edge i→j. A node table may number the rows from 1, like the file, or from 0."""
    # SciPy's parser can run past the end of a last line that has no line break.
    content = read_text_bytes(path, partial(_announced_entries, path)) + b"\n"
    with reading(path):
        entries = _announced_entries(path, content[:MAX_LINE_BYTES])
        # SciPy allocates what the header announces before it reads a line.
        if entries > len(content):
            raise DataError(f"{path}: is truncated; it announces {entries} entries in {len(content)} bytes")
        adjacency = sparse.coo_array(scipy.io.mmread(io.BytesIO(content)))
    if options.reads_weights and (entry := first(unusable_weights(adjacency.data.real))) is not None:
        row, column = adjacency.row[entry] + 1, adjacency.col[entry] + 1
        # The last match, since the line of sizes may look like an entry.
        lines = list(re.finditer(rb"(?m)^[ \t]*%d[ \t]+%d[ \t]" % (row, column), content))
        place = f"line {line_at(content, lines[-1].start())}" if lines else f"entry ({row}, {column})"
        raise DataError(f"{path}, {place}: holds {adjacency.data[entry]}; {WEIGHT_ADVICE}")
    graph = graph_of_adjacency(str(path), adjacency, options.reads_weights)
    graph.name, num_nodes = uncompressed_name(path).stem, graph.num_nodes
    if nodes is None:
        return graph
    if len(nodes.ids) != num_nodes:
        raise DataError(f"{nodes.path}: has {len(nodes.ids)} nodes, but {path} has {num_nodes} rows")
    start = 0 if look_up(pa.array(["0"]), nodes.ids)[0] >= 0 else 1
    numbers = look_up(pa.array(np.arange(num_nodes) + start).cast(pa.string()), nodes.ids)
    if (row := first(numbers < 0)) is not None:
        raise DataError(f"{nodes.path}: has no id '{row + start}' for row {row + 1} of {path}")
    return replace(graph, edge_index=numbers[graph.edge_index], ids=stored_ids(nodes.ids))


def _announced_entries(path: Path, start: bytes | bytearray) -> int:
    """Check the header, which is in `start`."""
    rows, columns, entries, form, _, symmetry = scipy.io.mminfo(io.BytesIO(start + b"\n"))
    as_count(f"{path}: the size", max(rows, columns))
    as_count(f"{path}: the number of entries", entries)
    # SciPy writes out of bounds when such a matrix has too many values.
    if form == "array" and symmetry != "general":
        raise DataError(f"{path}: a {symmetry} matrix must be in coordinate format")
    return entries
