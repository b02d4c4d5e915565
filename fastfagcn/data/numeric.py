"""Reads the feature columns of a table as numbers, in either decimal convention."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastfagcn.data.errors import DataError, shown
from fastfagcn.data.table import Table, first, matches

_GAPS = " '’\u00a0\u202f"
# 1,234 is a fraction or over a thousand, and so is 1.234.
_EITHER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


def _grammar(mark: str, separator: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{separator}{_GAPS}]\d{{3}})+)"
    return rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"


_OTHER_MARK = {".": ",", ",": "."}
_GRAMMARS = {mark: _grammar(mark, other) for mark, other in _OTHER_MARK.items()}


def read_features(table: Table, columns: Sequence[int]) -> np.ndarray:
    """The columns as a finite float32 matrix."""

    @cache
    def decimal_marks() -> set[str]:
        """The marks that some cell of the table uses in a way that can only be decimal."""
        found: set[str] = set()
        for column in filter(lambda column: _is_text(table.columns[column]), columns):
            cells = _tidy(table, column)
            for mark in _GRAMMARS.keys() - found:
                marked = cells.filter(pc.match_substring(cells, mark))
                if (matches(marked, _GRAMMARS[mark]) & ~matches(marked, _EITHER)).any():
                    found.add(mark)
        return found

    x = np.empty((len(table), len(columns)), np.float32)
    values = [_plain_numbers(table, column) for column in columns]
    # Without a sign of the other convention, 1.234 is what it looks like.
    doubtful = table.delimiter == ";" or any(numbers is None for numbers in values)
    for place, (column, numbers) in enumerate(zip(columns, values, strict=True)):
        if numbers is None or (
            doubtful and table.delimiter and matches(table.columns[column], _EITHER).any()
        ):
            numbers = _written_numbers(table, column, decimal_marks())
        if (row := first(~np.isfinite(numbers))) is not None:
            raise _not_a_number(table, row, column)
        x[:, place] = numbers
    return x


def _is_text(values: pa.ChunkedArray) -> bool:
    return not (pa.types.is_primitive(values.type) or pa.types.is_decimal(values.type))


def _plain_numbers(table: Table, column: int) -> np.ndarray | None:
    values = table.columns[column]
    if pa.types.is_temporal(values.type):
        raise DataError(
            f"{table.path}, column {shown(table.names[column])}: holds {values.type}, not numbers"
        )
    try:
        # A failing cast is slow, as it describes every bad cell, so the first few go ahead.
        _float32(values[:16])
        return _float32(values)
    except pa.ArrowException:
        return None


def _float32(values: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(values.cast(pa.float32(), safe=False))


def _tidy(table: Table, column: int) -> pa.ChunkedArray:
    return pc.replace_substring(pc.utf8_trim_whitespace(table.text(column)), "−", "-")


def _written_numbers(table: Table, column: int, marks: set[str]) -> np.ndarray:
    coded = pc.dictionary_encode(_tidy(table, column).combine_chunks())
    cells, codes = coded.dictionary, np.asarray(coded.indices)
    fits = {mark: matches(cells, grammar) for mark, grammar in _GRAMMARS.items()}
    either = matches(cells, _EITHER)
    if len(marks) != 1:
        if not marks and table.delimiter != ";":
            either &= matches(cells, ",")
        if (row := first(either[codes])) is not None:
            raise table.error(
                row,
                column,
                f"{shown(cells[codes[row]])} may be a fraction or thousands; "
                "write the numbers with one decimal mark and four decimals, or without separators",
            )
    numbers = np.full(len(cells), np.nan, np.float32)
    # Where both conventions fit, the table's own comes last and so prevails.
    for mark in ".," if marks == {","} else ",.":
        digits = pc.replace_substring_regex(cells.filter(fits[mark]), f"[{_OTHER_MARK[mark]}{_GAPS}]", "")
        numbers[fits[mark]] = _float32(pc.replace_substring(digits, mark, "."))
    numbers[matches(cells, "(?i)^true$")] = 1
    numbers[matches(cells, "(?i)^false$")] = 0
    return numbers[codes]


def _not_a_number(table: Table, row: int, column: int) -> DataError:
    cell = table.text(column)[row].as_py()
    problem = f"{shown(cell)} is not a finite number" if cell else "the feature is missing"
    return table.error(row, column, f"{problem}; every column but id, label and split is a feature")
