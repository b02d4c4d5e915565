"""A table that knows where in its file each row was."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastfagcn.data.errors import DataError, reading, shown
from fastfagcn.data.formulas import unescape

_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")


@dataclass(frozen=True)
class Table:
    """Columns of a file: all text if `delimiter` is set, and typed for Parquet.

    A column named "" is a saved row index. `lines` holds each row's line, or its number in Parquet.
    """

    path: Path
    names: list[str]
    columns: list[pa.ChunkedArray]
    lines: Any
    delimiter: str | None = None

    def __len__(self) -> int:
        return len(self.lines)

    def place(self, row: int) -> str:
        return f"{'line' if self.delimiter else 'row'} {self.lines[row]}"

    def error(self, row: int, column: int, problem: str) -> DataError:
        name = shown(self.names[column]) if self.names[column] else column + 1
        return DataError(f"{self.path}, {self.place(row)}, column {name}: {problem}")

    def take(self, rows: np.ndarray) -> "Table":
        """The rows that a mask or an index array selects."""
        select = pc.filter if rows.dtype == bool else pc.take
        return replace(
            self, columns=[select(column, rows) for column in self.columns], lines=self.lines[rows]
        )

    def find(self, keys: Iterable[str]) -> int | None:
        """The column with the first of `keys` that is there, whatever its case and punctuation."""
        present = list(map(name_key, self.names))
        for key in keys:
            if present.count(key) > 1:
                raise DataError(f"{self.path}: more than one column is named {key!r}")
            if key in present:
                return present.index(key)
        return None

    def raw_text(self, column: int) -> pa.ChunkedArray:
        values = self.columns[column]
        try:
            return values.cast(pa.string()).fill_null("")
        except pa.ArrowException:
            name = shown(self.names[column])
            raise DataError(f"{self.path}, column {name}: {values.type} cannot be read as text") from None

    def text(self, column: int) -> pa.ChunkedArray:
        return self.clean(self.raw_text(column))

    def clean(self, texts: pa.Array) -> pa.Array:
        """What cells stand for, without the padding and escapes of a text file."""
        return clean_cells(texts) if self.delimiter else texts

    def blank_rows(self, columns: Sequence[int], rows: np.ndarray | None = None) -> np.ndarray:
        """Those of `rows` (by default all) that have nothing in any of `columns`."""
        for column in columns:
            if rows is None:
                rows = np.flatnonzero(is_blank(self.raw_text(column)))
            elif len(rows):
                rows = rows[is_blank(self.raw_text(column).take(rows))]
        return np.arange(len(self)) if rows is None else rows

    def without(self, rows: np.ndarray) -> "Table":
        if not len(rows):
            return self
        if rows[0] == len(self) - len(rows):
            # Blank rows at the end are the usual case, and need no copy.
            columns = [column[: rows[0]] for column in self.columns]
            return replace(self, columns=columns, lines=self.lines[: rows[0]])
        keep = np.ones(len(self), bool)
        keep[rows] = False
        return self.take(keep)


def name_key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def column_name(name: str) -> str:
    return "" if _INDEX_NAME.fullmatch(name) else name


def holds_any(texts: pa.Array | pa.ChunkedArray, characters: bytes) -> bool:
    """A quick test that spares slower ones: false only if no text has any of the bytes."""
    chunks = texts.chunks if isinstance(texts, pa.ChunkedArray) else [texts]
    contents = (bytes(chunk.buffers()[2] or b"") for chunk in chunks)
    return any(character in content for content in contents for character in characters)


def clean_cells(texts: pa.Array) -> pa.Array:
    # Every kind of space in UTF-8 begins with one of these bytes.
    if holds_any(texts, b" \t\n\v\f\r\x1c\x1d\x1e\x1f\xc2\xe1\xe2\xe3"):
        if holds_any(texts, b'"'):
            # The parser sees no quotes in `a, "b"`, because of the space before them.
            texts = pc.replace_substring_regex(texts, r'^\s+"([^"]*)"\s*$', r"\1")
        texts = pc.utf8_trim_whitespace(texts)
    return unescape(texts) if holds_any(texts, b"'") else texts


def is_blank(texts: pa.Array) -> np.ndarray:
    return np.asarray(pc.or_(pc.equal(pc.binary_length(texts), 0), pc.utf8_is_space(texts)), dtype=bool)


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(texts, pattern), dtype=bool)


def first(mask: np.ndarray) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def read_parquet(path: Path) -> Table:
    import pyarrow.parquet

    with reading(path), pa.OSFile(str(path)) as file:
        table = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True).read()
        table.validate(full=True)
        names, columns = list(map(column_name, table.column_names)), table.columns
        # pandas stores an index of evenly spaced integers as a description rather than a column.
        for index in (table.schema.pandas_metadata or {}).get("index_columns", []):
            if isinstance(index, dict) and index.get("name") and index["name"] not in names:
                values = range(index["start"], index["stop"], index["step"])
                if len(values) == len(table):
                    names.append(str(index["name"]))
                    columns.append(pa.chunked_array([np.arange(values.start, values.stop, values.step)]))
    return Table(path, names, columns, np.arange(1, len(table) + 1))
