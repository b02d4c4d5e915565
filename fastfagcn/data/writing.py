"""Writes tables as CSV, TSV or Parquet."""

from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from fastfagcn.data.atomic import replacing
from fastfagcn.data.errors import DataError, shown
from fastfagcn.data.table import FORMULA, matches
from fastfagcn.progress import stage

if TYPE_CHECKING:
    import pandas as pd

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
# Every delimiter counts, because a spreadsheet splits on that of its own locale.
_NEEDS_QUOTES = '[,;\t"\r\n]'
_NEGATIVE_NUMBER = r"^-(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def check_table_path(path: str | Path) -> None:
    """Raise `DataError` unless `path` can name a table, so that a command can fail early."""
    if Path(path).suffix.lower() not in (*_DELIMITERS, ".parquet"):
        raise DataError(f"{path}: a table's name must end in .csv, .tsv or .parquet")
    if Path(path).exists() and not Path(path).is_file():
        raise DataError(f"{path}: exists and is not a regular file")


def write_table(frame: "pd.DataFrame", path: str | Path) -> str | None:
    """Write the columns of `frame`, without its index, in the format that the suffix of `path` names.

    An existing file is replaced only once the new one is complete. In CSV and TSV, text that begins with
    `=`, `+`, `-` or `@` and is not a plain negative number gets a leading apostrophe, so that a spreadsheet
    shows it as text; `load_dataset` removes the apostrophe. If any cell got one, a remark is returned.
    """
    check_table_path(path)
    if frame.columns.has_duplicates:
        raise DataError(
            f"{path}: two columns would be named {frame.columns[frame.columns.duplicated()][0]!r}"
        )
    table = pa.table({str(name): pa.array(column) for name, column in frame.items()})
    suffix, marked = Path(path).suffix.lower(), 0
    with stage(f"writing {shown(Path(path).name)}"), replacing(path) as draft:
        if suffix == ".parquet":
            pa.parquet.write_table(table, draft)
        else:
            with pa.OSFile(str(draft), "wb") as file:
                # Arrow always quotes its own header, which trips up line-based tools.
                _write_rows([pa.array([name]) for name in table.column_names], file, _DELIMITERS[suffix])
                marked = _write_rows(table.columns, file, _DELIMITERS[suffix])
    remark = f"{path}: {marked:,} cells got a leading apostrophe, so that a spreadsheet shows them as text"
    return f"{remark}; for other programs, write Parquet (.parquet)" if marked else None


def _write_rows(columns: list[pa.Array], file: pa.NativeFile, delimiter: str) -> int:
    """Returns how many cells were marked as text."""
    cells, quoting, marked = {}, "none", 0
    for number, column in enumerate(columns):
        if not pa.types.is_primitive(column.type):
            texts = column.cast(pa.large_string())
            is_formula = matches(texts, f"^{FORMULA}") & ~matches(texts, _NEGATIVE_NUMBER)
            column = pc.if_else(is_formula, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)
            marked += int(is_formula.sum())
            if pc.any(pc.match_substring_regex(column, _NEEDS_QUOTES)).as_py():
                quoting = "needed"
        cells[str(number)] = column
    options = pa.csv.WriteOptions(include_header=False, delimiter=delimiter, quoting_style=quoting)
    pa.csv.write_csv(pa.table(cells), file, options)
    return marked
