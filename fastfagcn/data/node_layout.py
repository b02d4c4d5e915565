"""Finds a node table's delimiter and its header, if it has one, and reads the rows below."""

import re
from collections.abc import Collection
from pathlib import Path

from fastfagcn.data.delimited import DELIMITERS, DelimitedFile, Row, comment_rows, looks_tabular, usual_width
from fastfagcn.data.errors import DataError, shown
from fastfagcn.data.numeric import PLAIN
from fastfagcn.data.table import Table, column_name, is_parquet, name_key, read_parquet
from fastfagcn.data.text_file import read_text_bytes

ID_KEYS = ("id", "nodeid", "node")
ID_ADVICE = (
    "name the column of ids with --id, or its place, as in --id 1 --label 2; "
    "if the edges refer to the rows by number, give --id row-from-0 or --id row-from-1"
)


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
            f"{path}: has no header with a column {min(keys)!r}; line {line} is {shown(text)}; {ID_ADVICE}"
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
