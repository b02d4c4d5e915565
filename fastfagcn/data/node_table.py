"""Reads a table with one row for each node: its id, label, split and features."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastfagcn.data.alignment import find_columns
from fastfagcn.data.dataset import Dataset, Split
from fastfagcn.data.delimited import DELIMITERS, DelimitedFile, Row, comment_rows, looks_tabular, usual_width
from fastfagcn.data.errors import DataError, shown, some_of
from fastfagcn.data.ids import node_ids, stored_ids
from fastfagcn.data.labels import read_labels, read_split
from fastfagcn.data.numeric import read_features
from fastfagcn.data.table import Table, column_name, first, is_parquet, name_key, read_parquet

ID_KEYS = ("id", "nodeid", "node")


@dataclass(frozen=True)
class Nodes:
    """What a node table gives to a `Dataset`."""

    path: Path
    ids: pa.Array
    x: np.ndarray | None = None
    y: np.ndarray | None = None
    class_names: list[str] = field(default_factory=list)
    feature_names: list[str] | None = None
    splits: list[Split] = field(default_factory=list)

    def with_edges(self, name: str, edge_index: np.ndarray) -> Dataset:
        names = stored_ids(self.ids), self.class_names, self.feature_names
        return Dataset(name, edge_index, len(self.ids), self.x, self.y, *names, self.splits)


def read_nodes(path: Path, label: str | None, features: Sequence[str] | None, skip: Collection[str]) -> Nodes:
    table = read_node_table(path)
    id_column = table.find(ID_KEYS)
    if id_column is None:
        if "" not in table.names:
            raise DataError(f"{path}: has no column 'id'; it has {some_of(table.names)}")
        id_column = table.names.index("")
    for name, count in Counter(filter(None, table.names)).items():
        if count > 1:
            raise DataError(f"{path}: {count} columns are named {shown(name)}")

    # A column called "label" is never a feature, even beside another label: it would give the answer away.
    label_column = default_label = table.find(["label"])
    if label is not None:
        label_column = None
        if features is None or label.casefold() in map(str.casefold, table.names):
            [label_column] = find_columns(str(path), table.names, [label])
    split_column = table.find(["split"])
    reserved = (id_column, label_column, default_label, split_column)
    others = [column for column in range(len(table.names)) if column not in reserved]
    if features is None and table.delimiter:
        # Only the columns before the first name can be a saved row index.
        for column in (column for column in others if not table.names[column]):
            if any(table.names[:column]) and len(table.blank_rows([column])) < len(table):
                raise DataError(f"{path}: column {column + 1} has values but no name")

    ids = node_ids(table, id_column)
    y, class_names = (
        (None, []) if label_column is None or "label" in skip else read_labels(table, label_column)
    )
    splits = (
        [] if split_column in (None, label_column) or "split" in skip else read_split(table, split_column)
    )
    table, columns = _spread_vectors(table, [column for column in others if table.names[column]], features)
    names = [table.names[column] for column in columns]
    if features is not None:
        columns, names = [columns[k] for k in find_columns(str(path), names, features)], list(features)
    x = read_features(table, columns) if columns else None
    return Nodes(path, ids, x, y if class_names else None, class_names, names or None, splits)


def read_node_table(path: Path, id_keys: Sequence[str] = ID_KEYS) -> Table:
    """The rows below the header, which is the first full row that names an id column."""
    table = read_parquet(path) if is_parquet(path) else _read_text(DelimitedFile(path), id_keys)
    if not len(table):
        raise DataError(f"{path}: has no rows below its header")
    return table


def _read_text(file: DelimitedFile, id_keys: Sequence[str]) -> Table:
    samples = {delimiter: file.first_rows(delimiter) for delimiter in DELIMITERS}
    headers = {delimiter: _find_header(rows, id_keys) for delimiter, rows in samples.items()}
    delimiter = max(DELIMITERS, key=lambda d: (headers[d] is not None, looks_tabular(samples[d])))
    if (header := headers[delimiter]) is None:
        line, text = next((k, text.strip()) for k, text in enumerate(file.first_lines, 1) if text.strip())
        raise DataError(f"{file.path}: has no header with a column 'id'; line {line} is {shown(text)}")
    table = file.read(delimiter, header.last_line + 1, header.cells)
    if len(table.names) == 1:
        return table
    # In a padded file a comment has as many cells as a node, but only the first is filled.
    comments = comment_rows(table.columns[0])
    return table.without(comments[table.take(comments).blank_rows(range(1, len(table.names)))])


def _find_header(rows: list[Row], id_keys: Sequence[str]) -> Row | None:
    width = usual_width([len(row.cells) for row in rows if not row.is_comment])
    named = [row for row in rows if not set(id_keys).isdisjoint(map(name_key, row.cells))]
    # pandas and R leave the name of the row index empty.
    indexed = [row for row in rows if len(row.cells) >= width][:1]
    indexed = [row for row in indexed if not column_name(row.cells[0])]
    full = [
        row for row in named if len(row.cells) == width or (len(row.cells) > width and not row.is_comment)
    ]
    return next(iter(full or indexed or [row for row in named if not row.is_comment]), None)


def _spread_vectors(
    table: Table, columns: list[int], features: Sequence[str] | None
) -> tuple[Table, list[int]]:
    """Give each position of a Parquet column of vectors a column of its own, named as in "embedding[0]"."""
    names, values, spread = list(table.names), list(table.columns), []
    stems = {name.rpartition("[")[0].casefold() for name in features or ()}
    for column in columns:
        is_list = isinstance(values[column].type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
        if not is_list or (features is not None and names[column].casefold() not in stems):
            spread.append(column)
            continue
        lengths = np.asarray(pc.list_value_length(values[column]).fill_null(0))
        if (row := first(lengths != lengths[0])) is not None:
            raise table.error(row, column, f"has {lengths[row]} values, but the first row has {lengths[0]}")
        for position in range(lengths[0]):
            spread.append(len(names))
            names.append(f"{names[column]}[{position}]")
            values.append(pc.list_element(values[column], position))
    return replace(table, names=names, columns=values), spread
