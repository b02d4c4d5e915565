"""Reads a table with one row for each node: its id, label, split and features."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastfagcn.data.alignment import find_columns
from fastfagcn.data.columns import add_features, choose_features
from fastfagcn.data.dataset import Column, Dataset
from fastfagcn.data.delimited import DELIMITERS, DelimitedFile, Row, comment_rows, looks_tabular, usual_width
from fastfagcn.data.errors import DataError, shown, some_of
from fastfagcn.data.ids import Nodes, node_ids, stored_ids
from fastfagcn.data.labels import add_labels, read_split
from fastfagcn.data.numeric import PLAIN
from fastfagcn.data.options import ReadOptions
from fastfagcn.data.table import ID_NAME, TOTALS, Table, column_name, is_parquet, name_key, read_parquet
from fastfagcn.data.text_file import read_text_bytes

ID_KEYS = ("id", "nodeid", "node")
# Values of --id that number the rows instead of naming a column, with the first row's id.
_ROW_ORDERS = {"row-from-0": 0, "row-from-1": 1}
_ID_ADVICE = (
    "name the column of ids with --id, or its place, as in --id 1 --label 2; "
    "if the edges refer to the rows by number, give --id row-from-0 or --id row-from-1"
)


class Roles(NamedTuple):
    id: int
    label: int | None
    split: int | None


def read_with_nodes(path: Path, read_edges: Callable[[Nodes], Dataset], options: ReadOptions) -> Dataset:
    """The graph that `read_edges` makes of the table's ids, with the table's labels, split and features."""
    if options.id in _ROW_ORDERS or (options.id or "").isdecimal():
        named = [*ID_KEYS, "label", options.label or "", *(options.features or ()), *(options.ignore or ())]
        table = read_node_table(
            path, {name_key(name) for name in named if name and not name.isdecimal()}, False
        )
    else:
        table = read_node_table(path, ID_KEYS if options.id is None else [name_key(options.id)])
    if options.id in _ROW_ORDERS:
        numbers = pa.chunked_array([np.arange(len(table)) + _ROW_ORDERS[options.id]])
        table = replace(table, names=[*table.names, options.id], columns=[*table.columns, numbers])
    ignored = {_find_column(table, name, options.encoder is None) for name in options.ignore or ()}
    roles = _find_roles(table, options, ignored)
    others = [column for column, name in enumerate(table.names) if name and column not in roles]
    # A column called "label" is never a feature, even beside another label: it would give the answer away.
    usable = [
        k
        for k in others
        if name_key(table.names[k]) != "label" and (options.knows_columns or k not in ignored)
    ]
    table, features = choose_features(table, usable, options)
    # Without features, a row says nothing about a node that has no label, so it need not be there.
    # But a missing row would shift the ids that come from row order.
    is_partial = not features and roles.label is not None and options.id not in _ROW_ORDERS
    graph = read_edges(Nodes(path, node_ids(table, roles.id), options.partial or is_partial))
    parts = (f"{role} {shown(table.names[k])}" for role, k in roles._asdict().items() if k is not None)
    graph.notes.append(f"nodes: {', '.join(parts)}")
    table = _fit_rows(table, graph)
    if roles.label is not None and "label" not in options.skip:
        add_labels(graph, table, roles.label, options)
    if roles.split is not None and "split" not in options.skip:
        graph.splits = read_split(table, roles.split)
    add_features(graph, table, features, options)
    if unused := [table.names[k] for k in sorted({*others} - {*features}) if not table.is_list(k)]:
        graph.notes.append(f"left out: {some_of(unused)}")
        graph.columns += [Column(name, []) for name in unused]
    return graph


def _find_column(table: Table, name: str, is_needed: bool) -> int | None:
    """The column of this name, or else at this place from 1."""
    if name.isdecimal() and name not in table.names and 0 < int(name) <= len(table.names):
        return int(name) - 1
    is_needed |= name.casefold() in map(str.casefold, table.names)
    return find_columns(table.path, table.names, [name])[0] if is_needed else None


def _find_roles(table: Table, options: ReadOptions, ignored: set[int | None]) -> Roles:
    for name, count in Counter(filter(None, table.names)).items():
        if count > 1:
            raise DataError(f"{table.path}: {count} columns are named {shown(name)}")
    label, split = (table.find([key]) for key in ("label", "split"))
    if options.label is not None:
        # The data for a trained model need not have labels.
        label = _find_column(table, options.label, options.encoder is None)
    id_column = _find_id(table) if options.id is None else _find_column(table, options.id, True) or 0
    if label == id_column:
        raise DataError(f"{table.path}: {shown(table.names[label])} cannot be both --id and --label")
    # Only the columns before the first name can be a saved row index.
    for column, name in enumerate(
        table.names if table.delimiter and options.features is None and not options.knows_columns else ()
    ):
        if not name and any(table.names[:column]) and len(table.blank_rows([column])) < len(table):
            raise DataError(f"{table.path}: column {column + 1} has values but no name")
    return Roles(
        id_column, None if label in ignored else label, None if split in {label, *ignored} else split
    )


def _find_id(table: Table) -> int:
    if (column := table.find(ID_KEYS)) is not None:
        for other, name in enumerate(table.names):
            # A database's own key may stand beside the one that the edges use, and both would match them.
            if (ID_NAME.search(name) or name_key(name) in ID_KEYS) and not table.is_list(other):
                ids, cells = table.text(column), table.text(other)
                if not cells.equals(ids) and pc.all(pc.is_in(ids, cells)).as_py():
                    raise table.error(0, other, "has the ids in another order; name the right ones with --id")
        return column
    if "" not in table.names:
        raise DataError(f"{table.path}: has no column 'id' among {some_of(table.names)}; {_ID_ADVICE}")
    # The unnamed row index serves, unless a column has an id's name, or the index's values in another order.
    index, top = table.text(table.names.index("")), table.take(np.arange(min(len(table), 100)))
    for column, name in enumerate(table.names):
        cells = index[:100] if table.is_list(column) else top.text(column)
        is_shuffled = not cells.equals(index[:100]) and pc.sum(pc.is_in(index, cells)).as_py() == len(cells)
        if is_shuffled or ID_NAME.search(name):
            raise DataError(
                f"{table.path}: the edges may refer to {shown(name)} or to the unnamed row index; "
                f'choose with --id {shown(name)} or --id ""'
            )
    return table.names.index("")


def _fit_rows(table: Table, graph: Dataset) -> Table:
    """Drop the last rows if they are totals, which no edge names, and add one for each unlisted node."""
    while graph.ids is not None and (last := len(table) - 1) and TOTALS.fullmatch(graph.ids[last]):
        if (graph.edge_index == last).any():
            break
        graph.notes.append(f"left out: {table.place(last)}, a row of totals")
        graph.edge_index[graph.edge_index > last] -= 1
        graph.ids, graph.num_nodes = stored_ids(pa.array(np.delete(graph.ids, last))), graph.num_nodes - 1
        table = table.without(np.array([last]))
    if not (count := graph.num_nodes - len(table)):
        return table
    graph.notes.append(f"only in the edges, and so without a label: {count:,} nodes")
    columns = [pa.chunked_array([*old.chunks, pa.nulls(count, old.type)]) for old in table.columns]
    return replace(table, columns=columns, lines=np.pad(table.lines, (0, count)))


def read_node_table(path: Path, keys: Collection[str] = ID_KEYS, needs_header: bool = True) -> Table:
    """The rows below the header, which is the first full row with a name whose key is among `keys`.

    Unless it `needs_header`, a table may have none. Its columns are then named "1", "2" and so on.
    """
    table = read_parquet(path) if is_parquet(path) else _read_text(path, keys, needs_header)
    if not len(table):
        raise DataError(f"{path}: has no rows below its header")
    return table


def _read_text(path: Path, keys: Collection[str], needs_header: bool) -> Table:
    file = DelimitedFile(path, read_text_bytes(path))
    samples = {delimiter: file.first_rows(delimiter) for delimiter in DELIMITERS}
    headers = {d: (_find_header if needs_header else _header_on_top)(samples[d], keys) for d in DELIMITERS}
    delimiter = max(DELIMITERS, key=lambda d: (headers[d] is not None, looks_tabular(samples[d])))
    rows = [row for row in samples[delimiter] if not row.is_comment]
    if header := headers[delimiter]:
        table = file.read(delimiter, header.last_line + 1, header.cells)
    elif rows and not needs_header:
        width = max(len(row.cells) for row in rows)
        table = file.read(delimiter, rows[0].line, [str(place + 1) for place in range(width)])
    else:
        line, text = next((k, text.strip()) for k, text in enumerate(file.first_lines, 1) if text.strip())
        raise DataError(
            f"{path}: has no header with a column {min(keys)!r}; line {line} is {shown(text)}; {_ID_ADVICE}"
        )
    if len(table.names) == 1:
        return table
    # In a padded file a comment has as many cells as a node, but only the first is filled.
    comments = comment_rows(table.columns[0])
    return table.without(comments[table.take(comments).blank_rows(range(1, len(table.names)))])


def _header_on_top(rows: list[Row], keys: Collection[str]) -> Row | None:
    """The first full row, if it has a known name, or has only words while a column below has only numbers."""
    rows = [row for row in rows if not row.is_comment]
    width = usual_width([len(row.cells) for row in rows])
    if not (rows := [row for row in rows if len(row.cells) >= width]):
        return None
    columns = zip(*(row.cells for row in rows[1:]), strict=False)
    has_numbers = any(all(re.fullmatch(f"({PLAIN})?", cell) for cell in cells) for cells in columns)
    is_worded = has_numbers and not any(re.fullmatch(PLAIN, cell) for cell in rows[0].cells)
    return rows[0] if is_worded or any(name_key(cell) in keys for cell in rows[0].cells) else None


def _find_header(rows: list[Row], id_keys: Collection[str]) -> Row | None:
    width = usual_width([len(row.cells) for row in rows if not row.is_comment])
    # Rows of numbers are passed over whole, which saves time on wide tables.
    worded = (row for row in rows if not name_key("".join(row.cells)).isdecimal())
    named = [row for row in worded if not set(id_keys).isdisjoint(map(name_key, row.cells))]
    # pandas and R leave the name of the row index empty.
    indexed = [row for row in rows if len(row.cells) >= width][:1]
    indexed = [row for row in indexed if not column_name(row.cells[0])]
    full = [
        row for row in named if len(row.cells) == width or (len(row.cells) > width and not row.is_comment)
    ]
    return next(iter(full or indexed or [row for row in named if not row.is_comment]), None)
