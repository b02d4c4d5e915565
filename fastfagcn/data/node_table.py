"""Reads a table with one row for each node: its id, label, split and features."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastfagcn.data.alignment import find_columns
from fastfagcn.data.columns import add_features, choose_features
from fastfagcn.data.dataset import Column, Dataset
from fastfagcn.data.errors import DataError, shown, some_of
from fastfagcn.data.ids import Nodes, node_ids, stored_ids
from fastfagcn.data.labels import add_labels, read_split
from fastfagcn.data.node_layout import ID_ADVICE, ID_KEYS, read_node_table
from fastfagcn.data.options import ReadOptions
from fastfagcn.data.table import ID_NAME, TOTALS, Table, first, name_key

# Values of --id that number the rows instead of naming a column, with the first row's id.
_ROW_ORDERS = {"row-from-0": 0, "row-from-1": 1}


class Roles(NamedTuple):
    id: int
    label: int | None
    split: int | None


def read_with_nodes(path: Path, read_edges: Callable[[Nodes], Dataset], options: ReadOptions) -> Dataset:
    """The graph that `read_edges` makes of the table's ids, with the table's labels, split and features."""
    if (encoder := options.encoder) and (encoder.used or not encoder.num_features):
        coded = [column.name for column in encoder.used if column.categories]
        options = replace(options, features=[column.name for column in encoder.used], categorical=coded)
    table = _read_table(path, options)
    ignored = {_find_column(table, name, options.encoder is None) for name in options.ignore or ()}
    roles = _find_roles(table, options, ignored)
    others = [column for column, name in enumerate(table.names) if name and column not in roles]
    # A column called "label" is never a feature, even beside another label: it would give the answer away.
    usable = [column for column in others if name_key(table.names[column]) != "label"]
    usable = usable if options.features else [column for column in usable if column not in ignored]
    table, features = choose_features(table, usable, options)
    # Without features, a row says nothing about a node that has no label, so it need not be there.
    # But a missing row would shift the ids that come from row order.
    is_partial = not features and roles.label is not None and options.id not in _ROW_ORDERS
    # Without a header, a title or a header may have been taken for the first node. If ids are row numbers,
    # such a row shifts all the others, and it is the last id that no edge names.
    lacks_header = table.names[roles.id] == str(roles.id + 1)
    doubtful_row = len(table) - 1 if options.id in _ROW_ORDERS else 0 if lacks_header else None
    graph = read_edges(Nodes(path, node_ids(table, roles.id), options.partial or is_partial, doubtful_row))
    parts = (f"{role} {shown(table.names[k])}" for role, k in roles._asdict().items() if k is not None)
    graph.notes.append(f"nodes: {', '.join(parts)}")
    table = _fit_rows(table, graph)
    if roles.label is not None and "label" not in options.skip:
        add_labels(graph, table, roles.label, options)
    if roles.split is not None and "split" not in options.skip:
        graph.splits = read_split(table, roles.split)
    add_features(graph, table, features, options)
    stems = {table.names[column].rpartition("[")[0] for column in features}
    if unused := [table.names[k] for k in sorted({*others} - {*features}) if table.names[k] not in stems]:
        graph.notes.append(f"left out: {some_of(unused)}")
        graph.columns += [Column(name, []) for name in unused]
    return graph


def _read_table(path: Path, options: ReadOptions) -> Table:
    """If the ids are given by place or by row order, the table needs no header."""
    if options.id not in _ROW_ORDERS and not (options.id or "").isdecimal():
        return read_node_table(path, ID_KEYS if options.id is None else [name_key(options.id)])
    names = [*ID_KEYS, "label", options.label or "", *(options.features or ()), *(options.ignore or ())]
    keys = {name_key(name) for name in names if name and not name.isdecimal()}
    table = read_node_table(path, keys, needs_header=False)
    if options.id not in _ROW_ORDERS:
        return table
    if len(table.names) == 1 and (row := first(np.diff(table.lines) > 1)) is not None:
        raise DataError(f"{path}, line {table.lines[row] + 1}: is blank; write ? for a node without a label")
    numbers = pa.chunked_array([np.arange(len(table)) + _ROW_ORDERS[options.id]])
    return replace(table, names=[*table.names, options.id], columns=[*table.columns, numbers])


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
    id_column = (
        _find_id(table, options.asks) if options.id is None else _find_column(table, options.id, True) or 0
    )
    if label == id_column:
        raise DataError(f"{table.path}: {shown(table.names[label])} cannot be both --id and --label")
    # Only the columns before the first name can be a saved row index.
    for column, name in enumerate(table.names if table.delimiter and options.features is None else ()):
        if not name and any(table.names[:column]) and len(table.blank_rows([column])) < len(table):
            raise DataError(f"{table.path}: column {column + 1} has values but no name")
    split = None if split in {label, *ignored} else split
    return Roles(id_column, None if label in ignored else label, split)


def _find_id(table: Table, asks: bool) -> int:
    if (column := table.find(ID_KEYS)) is not None:
        for other, name in enumerate(table.names if asks else ()):
            # A database's own key may stand beside the one that the edges use, and both would match them.
            if (ID_NAME.search(name) or name_key(name) in ID_KEYS) and not table.is_list(other):
                ids, cells = table.text(column), table.text(other)
                if not cells.equals(ids) and pc.all(pc.is_in(ids, cells)).as_py():
                    raise table.error(0, other, "has the ids in another order; name the right ones with --id")
        return column
    if "" not in table.names:
        raise DataError(f"{table.path}: has no column 'id' among {some_of(table.names)}; {ID_ADVICE}")
    # Take the unnamed row index for the ids, unless another column could be meant: one that is named like an
    # id, or one that holds the index's values in another order.
    index, top = table.text(table.names.index("")), table.take(np.arange(min(len(table), 100)))
    for column, name in enumerate(table.names if asks else ()):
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
