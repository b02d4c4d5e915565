"""Reads columns of a table as numbers, in either decimal convention."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastfagcn.data.errors import shown
from fastfagcn.data.table import MISSING_NUMBER, Table, encode, first, is_missing, matches, name_key

_GROUP_SEPARATORS = " '’\u00a0\u202f"
# 1,234 and 1.234 each mean a little over one in one convention, and over a thousand in the other.
_AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
# Numbers in any spelling, also as money or percent.
NUMBER_LIKE = rf"^[-+−(]?[$€£¥]? ?[-+]?[.,]?\d[\d.,{_GROUP_SEPARATORS}]*([eE][+-]?\d+)?[%$€£¥)]?$"
DATE = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4})([ t]|$)"


def _grammar(mark: str, separator: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{separator}{_GROUP_SEPARATORS}]\d{{3}})+)"
    return rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"


_OTHER_MARK = {".": ",", ",": "."}
_GRAMMARS = {mark: _grammar(mark, other) for mark, other in _OTHER_MARK.items()}

PLAIN = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
# Numbers in brackets, or between commas, or fractions between spaces. "555 0123" is none of these.
_VECTOR = rf"^([\[(]\s*{PLAIN}([\s,;]+{PLAIN})+\s*[\])]|{PLAIN}((, ?{PLAIN})+|( -?\d+\.[\de+-]+)+))$"
_VECTOR_NAMES = ("feat", "feats", "features", "embedding", "vector")


def read_vectors(table: Table, column: int) -> list[pa.ChunkedArray]:
    """A column for each position, if the cells are lists or text such as "0.5,2,-1"; or else none."""
    lists = table.columns[column]
    if not table.is_list(column):
        is_text = lists.type in (pa.string(), pa.large_string())
        if not is_text or not matches(lists[:100].drop_null(), _VECTOR).any():
            return []
        texts = pc.if_else(is_missing(table.text(column)), None, lists)
        # "1,5" is a number with a decimal comma, unless the column's name says otherwise.
        is_number = matches(texts.drop_null(), "|".join(_GRAMMARS.values())).all()
        is_named = name_key(table.names[column]) in _VECTOR_NAMES
        if (is_number and not is_named) or not matches(texts.drop_null(), _VECTOR).all():
            return []
        lists = pc.split_pattern_regex(pc.utf8_trim(texts, "[]() \r\n"), r"[\s,;]+")
        lists = lists.cast(pa.list_(pa.float32()))
    lengths = pc.list_value_length(lists)
    usual = pc.mode(lengths)[0]["mode"].as_py() if lengths.null_count < len(lengths) else 0
    is_odd = np.asarray(lengths.fill_null(usual)) != usual
    if is_odd.mean() > 0.1 and not table.is_list(column):
        return []  # Lists of any length, such as of tags, are ordinary text.
    if (row := first(is_odd)) is not None:
        raise table.error(row, column, f"has {lengths[row]} values, but other rows have {usual}")
    return [pc.list_element(lists, position) for position in range(usual)]


def read_numbers(
    table: Table, columns: Collection[int], advice: str, may_be_text: bool = False
) -> dict[int, np.ndarray]:
    """Columns as float32, with NaN in gaps. If they `may_be_text`, those of mostly text are left out."""
    plain = {column: _plain_numbers(table, column) for column in columns}
    columns = [k for k in columns if plain[k] is not None or not may_be_text or _holds_numbers(table, k)]
    # Only semicolons, or a number that Arrow cannot read, suggest that 1.234 may mean 1234.
    doubtful = table.delimiter == ";" or any(plain[column] is None for column in columns)
    marks, found = _decimal_marks(table, columns) if doubtful else set(), {}
    for column in columns:
        numbers = plain[column]
        is_text = table.delimiter and not pa.types.is_primitive(table.columns[column].type)
        if numbers is None or (doubtful and is_text and matches(table.text(column), _AMBIGUOUS).any()):
            numbers = _localised_numbers(table, column, marks)
        if (row := first(np.isinf(numbers))) is not None:
            raise table.error(row, column, f"{shown(table.text(column)[row])} is not a number; {advice}")
        found[column] = numbers
    return found


def _holds_numbers(table: Table, column: int) -> bool:
    codes, cells = encode(table.text(column))
    is_number = matches(cells, f"{NUMBER_LIKE}|(?i)^(true|false)$") & ~matches(cells, DATE)
    is_text = ~is_number & ~is_missing(cells, MISSING_NUMBER)
    return bool(is_number.any() and is_number[codes].sum() >= is_text[codes].sum())


def _decimal_marks(table: Table, columns: Collection[int]) -> set[str]:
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
        return None
    # A failing cast is slow, as it describes every bad cell, so try the first few alone.
    with suppress(pa.ArrowException):
        _float32(values[:16])
        return _float32(values)
    with suppress(pa.ArrowException):
        texts = table.text(column)
        filled = pc.if_else(is_missing(texts, MISSING_NUMBER), None, texts)
        _float32(filled[:16])
        return _float32(filled)
    return None


def _float32(values: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(values.cast(pa.float32(), safe=False))


def _number_texts(table: Table, column: int) -> pa.ChunkedArray:
    return pc.replace_substring(pc.utf8_trim_whitespace(table.text(column)), "−", "-")


def _localised_numbers(table: Table, column: int, marks: set[str]) -> np.ndarray:
    """Numbers with either decimal mark and thousands separators, and booleans; infinite for other text."""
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
    numbers = np.where(is_missing(cells, MISSING_NUMBER), np.float32(np.nan), np.float32(np.inf))
    # A cell such as 1,234 is a number with either decimal mark. The mark that the table uses elsewhere is
    # tried last, so that its reading stands.
    for mark in ".," if marks == {","} else ",.":
        digits = pc.replace_substring_regex(
            cells.filter(fits[mark]), f"[{_OTHER_MARK[mark]}{_GROUP_SEPARATORS}]", ""
        )
        numbers[fits[mark]] = _float32(pc.replace_substring(digits, mark, "."))
    numbers[matches(cells, "(?i)^true$")] = 1
    numbers[matches(cells, "(?i)^false$")] = 0
    return numbers[codes]
