"""Reads the feature columns of a table as numbers, in either decimal convention."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastfagcn.data.errors import DataError, shown
from fastfagcn.data.table import Table, encode, first, matches

_GROUP_SEPARATORS = " '’\u00a0\u202f"
# 1,234 and 1.234 each mean a little over one in one convention, and over a thousand in the other.
_AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


def _grammar(mark: str, separator: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{separator}{_GROUP_SEPARATORS}]\d{{3}})+)"
    return rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"


_OTHER_MARK = {".": ",", ",": "."}
_GRAMMARS = {mark: _grammar(mark, other) for mark, other in _OTHER_MARK.items()}


def read_features(table: Table, columns: Sequence[int]) -> np.ndarray:
    """The columns as a finite float32 matrix."""
    x = np.empty((len(table), len(columns)), np.float32)
    values = [_plain_numbers(table, column) for column in columns]
    # Only semicolons, or a number that Arrow cannot read, suggest that 1.234 may mean 1234.
    doubtful = table.delimiter == ";" or any(numbers is None for numbers in values)
    marks = _decimal_marks(table, columns) if doubtful else set()
    for place, (column, numbers) in enumerate(zip(columns, values, strict=True)):
        if numbers is None or (
            doubtful and table.delimiter and matches(table.text(column), _AMBIGUOUS).any()
        ):
            numbers = _localised_numbers(table, column, marks)
        if (row := first(~np.isfinite(numbers))) is not None:
            cell = table.text(column)[row].as_py()
            problem = f"{shown(cell)} is not a finite number" if cell else "the feature is missing"
            raise table.error(row, column, f"{problem}; every column but id, label and split is a feature")
        x[:, place] = numbers
    return x


def _decimal_marks(table: Table, columns: Sequence[int]) -> set[str]:
    """The marks that some text cell uses in a way that can only be decimal."""
    found: set[str] = set()
    for column in columns:
        if pa.types.is_primitive(kind := table.columns[column].type) or pa.types.is_decimal(kind):
            continue
        cells = _number_texts(table, column)
        for mark in _GRAMMARS.keys() - found:
            marked = cells.filter(pc.match_substring(cells, mark))
            if (matches(marked, _GRAMMARS[mark]) & ~matches(marked, _AMBIGUOUS)).any():
                found.add(mark)
    return found


def _plain_numbers(table: Table, column: int) -> np.ndarray | None:
    values = table.columns[column]
    if pa.types.is_temporal(values.type):
        raise DataError(
            f"{table.path}, column {shown(table.names[column])}: holds {values.type}, not numbers"
        )
    try:
        # A failing cast is slow, as it describes every bad cell, so try the first few alone.
        _float32(values[:16])
        return _float32(values)
    except pa.ArrowException:
        return None


def _float32(values: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(values.cast(pa.float32(), safe=False))


def _number_texts(table: Table, column: int) -> pa.ChunkedArray:
    return pc.replace_substring(pc.utf8_trim_whitespace(table.text(column)), "−", "-")


def _localised_numbers(table: Table, column: int, marks: set[str]) -> np.ndarray:
    """Numbers with either decimal mark and thousands separators, and booleans; NaN for anything else."""
    codes, cells = encode(_number_texts(table, column))
    fits = {mark: matches(cells, grammar) for mark, grammar in _GRAMMARS.items()}
    ambiguous = matches(cells, _AMBIGUOUS)
    if len(marks) != 1:
        if not marks and table.delimiter != ";":
            ambiguous &= matches(cells, ",")
        if (row := first(ambiguous[codes])) is not None:
            raise table.error(
                row,
                column,
                f"{shown(cells[codes[row]])} may be a fraction or thousands; "
                "write the numbers with one decimal mark and four decimals, or without separators",
            )
    numbers = np.full(len(cells), np.nan, np.float32)
    # A cell may fit both conventions. The table's own comes last, and overwrites the other.
    for mark in ".," if marks == {","} else ",.":
        digits = pc.replace_substring_regex(
            cells.filter(fits[mark]), f"[{_OTHER_MARK[mark]}{_GROUP_SEPARATORS}]", ""
        )
        numbers[fits[mark]] = _float32(pc.replace_substring(digits, mark, "."))
    numbers[matches(cells, "(?i)^true$")] = 1
    numbers[matches(cells, "(?i)^false$")] = 0
    return numbers[codes]
