"""Writes tables as CSV, TSV or Parquet."""

import csv
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from fastfagcn.data.atomic import replacing
from fastfagcn.data.errors import DataError
from fastfagcn.data.formulas import escape

if TYPE_CHECKING:
    import pandas as pd

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
# Every delimiter counts, because a spreadsheet splits on that of its own locale.
_NEEDS_QUOTES = '[,;\t"\r\n]'


def check_table_path(path: str | Path) -> None:
    """Raise `DataError` unless `path` can name a table, so that a command can fail early."""
    if Path(path).suffix.lower() not in (*_DELIMITERS, ".parquet"):
        raise DataError(f"{path}: a table's name must end in .csv, .tsv or .parquet")
    if Path(path).exists() and not Path(path).is_file():
        raise DataError(f"{path}: exists and is not a regular file")


def write_table(frame: "pd.DataFrame", path: str | Path) -> None:
    """Write the columns of `frame`, without its index, in the format that the suffix of `path` names.

    An existing file is replaced only once the new one is complete. In CSV and TSV, text that begins with
    `=`, `+`, `-` or `@` and is not a plain negative number gets a leading apostrophe, so that a spreadsheet
    shows it as text; `load_dataset` removes the apostrophe.
    """
    check_table_path(path)
    if frame.columns.has_duplicates:
        raise DataError(
            f"{path}: two columns would be named {frame.columns[frame.columns.duplicated()][0]!r}"
        )
    table = pa.table({str(name): pa.array(column) for name, column in frame.items()})
    suffix = Path(path).suffix.lower()
    with replacing(path) as draft:
        if suffix == ".parquet":
            pa.parquet.write_table(table, draft)
        else:
            _write_text(table, draft, _DELIMITERS[suffix])


def _write_text(table: pa.Table, path: Path, delimiter: str) -> None:
    names = escape(pa.array(table.column_names, pa.string()))
    columns, quoted = [], _needs_quotes(names)
    for column in table.columns:
        if not pa.types.is_primitive(column.type):
            column = escape(column.cast(pa.large_string()))
            quoted = quoted or _needs_quotes(column)
        columns.append(column)

    # Arrow's own header is always quoted, which trips up line-based tools.
    header = io.StringIO()
    quoting: Any = csv.QUOTE_ALL if _needs_quotes(names) else csv.QUOTE_MINIMAL
    csv.writer(header, delimiter=delimiter, lineterminator="\n", quoting=quoting).writerow(names.to_pylist())
    options = pa.csv.WriteOptions(
        include_header=False, delimiter=delimiter, quoting_style="needed" if quoted else "none"
    )
    with pa.OSFile(str(path), "wb") as file:
        file.write(header.getvalue().encode())
        pa.csv.write_csv(pa.table(columns, names=table.column_names), file, options)


def _needs_quotes(texts: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, _NEEDS_QUOTES)).as_py())
