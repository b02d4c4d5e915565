"""A table that knows where in its file each row was."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastfagcn.data.errors import DataError, check_room, reading, shown

# What spreadsheets, databases, pandas and R write for a missing value.
MISSING = ("", "?", "#n/a", "<na>", "n/a", "nan", "null", "\\n")
# These may be words, but not among numbers.
MISSING_NUMBER = (*MISSING, "na", "none", "-", ".", "missing", "unknown")
TOTALS = re.compile(r"(?i)((grand |sub)?totals?|all|sum|summe|gesamt|average|mean)( \(.*\))?:?")
# How a cell begins that a spreadsheet would run. One more apostrophe in front marks it as text.
FORMULA = r"['\s]*[=+\-@]"

ID_NAME = re.compile(r"(?i:(^|[\W_]|user|customer|account|client)(id|uuid|guid))$|[a-z]I[dD]$")
_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")


@dataclass(frozen=True)
class Table:
    """Columns of a file: all text if `delimiter` is set, and typed for Parquet.

    A column named "" is a saved row index. `lines` holds each row's line, or its number in Parquet.
    """

    path: Path
    names: list[str]
    columns: list[pa.ChunkedArray]
    lines: np.ndarray
    delimiter: str | None = None

    def __len__(self) -> int:
        return len(self.lines)

    def place(self, row: int) -> str:
        return f"{'line' if self.delimiter else 'row'} {self.lines[row]}"

    def error(self, row: int, column: int, problem: str) -> DataError:
        name = shown(self.names[column]) if self.names[column] else column + 1
        return DataError(f"{self.path}, {self.place(row)}, column {name}: {problem}")

    def take(self, rows: np.ndarray) -> "Table":
        return replace(self, columns=[column.take(rows) for column in self.columns], lines=self.lines[rows])

    def without(self, rows: np.ndarray) -> "Table":
        if not len(rows):
            return self
        keep = np.ones(len(self), bool)
        keep[rows] = False
        return replace(self, columns=[column.filter(keep) for column in self.columns], lines=self.lines[keep])

    def find(self, keys: Iterable[str]) -> int | None:
        """The column with the first of `keys` that is there, whatever its case and punctuation."""
        present = list(map(name_key, self.names))
        for key in keys:
            if present.count(key) > 1:
                raise DataError(f"{self.path}: more than one column is named {key!r}")
            if key in present:
                return present.index(key)
        return None

    def text(self, column: int) -> pa.ChunkedArray:
        values = self.columns[column]
        try:
            return values.cast(pa.large_string()).fill_null("")
        except pa.ArrowException:
            name = shown(self.names[column])
            raise DataError(f"{self.path}, column {name}: {values.type} cannot be read as text") from None

    def is_list(self, column: int) -> bool:
        return isinstance(self.columns[column].type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)

    def blank_rows(self, columns: Iterable[int]) -> np.ndarray:
        """The rows that have nothing in any of `columns`."""
        blank = np.ones(len(self), bool)
        for column in columns:
            if blank.any():
                blank &= is_blank(self.text(column))
        return np.flatnonzero(blank)


def name_key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def column_name(name: str) -> str:
    """The name, or "" if pandas made it up for a row index."""
    return "" if _INDEX_NAME.fullmatch(name) else name


def is_blank(texts: pa.Array) -> np.ndarray:
    return np.asarray(pc.or_(pc.equal(pc.binary_length(texts), 0), pc.utf8_is_space(texts)), dtype=bool)


def is_missing(texts: pa.Array, markers: Iterable[str] = MISSING) -> np.ndarray:
    return np.asarray(pc.is_in(pc.ascii_lower(texts), pa.array(markers, texts.type)), dtype=bool)


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(texts, pattern), dtype=bool)


def encode(values: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Each value's position among the distinct values, and those in order of appearance."""
    coded = values.dictionary_encode().combine_chunks()
    return np.asarray(coded.indices), coded.dictionary


def first(mask: np.ndarray) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def read_parquet(path: Path) -> Table:
    import pyarrow.parquet

    with reading(path), pa.OSFile(str(path)) as file:
        parquet = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True)
        # Repeats take no room in the file. In memory a value takes about 4 bytes, and a row's number 8.
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        count = sum(group.column(k).num_values for group in groups for k in range(group.num_columns))
        check_room(path, 4 * count + 8 * parquet.metadata.num_rows)
        table = parquet.read()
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
