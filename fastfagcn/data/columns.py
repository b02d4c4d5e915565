"""Turns a node table's columns into features: numbers with their gaps filled, and categories as 0 and 1."""

import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastfagcn.data.dataset import Column
from fastfagcn.data.errors import check_room
from fastfagcn.data.ids import plain_spelling
from fastfagcn.data.numeric import DATE
from fastfagcn.data.table import Table, encode, is_missing, matches

MAX_CATEGORIES = 100
ID_NAME = re.compile(r"(?i:(^|[\W_]|user|customer|account|client)(id|uuid|guid))$|[a-z]I[dD]$")
# Fewer values than this may count up, or be nearly all different, by chance.
_MANY = 20

# A column's cells: float32 with NaN in the gaps, or categories with "" there.
Cells: TypeAlias = np.ndarray | pa.DictionaryArray


def read_categories(table: Table, column: int) -> pa.DictionaryArray:
    codes, texts = encode(table.text(column))
    texts = pc.if_else(is_missing(texts), "", plain_spelling(texts))
    # "Pro" and "pro" are one category, but grades such as "A" and "a" may be two.
    texts = pc.if_else(pc.greater(pc.utf8_length(texts), 1), pc.utf8_lower(texts), texts)
    return texts.dictionary_encode().take(codes)


def why_unfit(cells: Cells) -> str | None:
    """The reason to leave a column out, if there is one."""
    if isinstance(cells, np.ndarray):
        span = float(cells.max()) - float(cells.min()) + 1
        if _MANY <= len(cells) == span == len(np.unique(np.rint(cells))):
            return "numbers the rows"
        return "empty" if np.isnan(cells).all() else None
    names = cells.dictionary.filter(pc.not_equal(cells.dictionary, ""))
    filled = int(np.count_nonzero(np.asarray(cells.indices) != cells.dictionary.index("").as_py()))
    if matches(names[:MAX_CATEGORIES], DATE).all():
        return "dates" if filled else "empty"
    return "ids or free text" if len(names) == filled or len(names) > max(_MANY, filled // 2) else None


def learn_column(name: str, cells: Cells, needed: Iterable[str]) -> Column:
    """Gaps get the mean. The most frequent categories are kept, and those that are `needed`."""
    if isinstance(cells, np.ndarray):
        filled = cells[~np.isnan(cells)]
        mean = np.float32(filled.sum(dtype=np.float64) / max(len(filled), 1))
        return Column(name, fill=float(mean), marks_gaps=len(filled) < len(cells))
    counts = pa.table({"name": cells.dictionary, "rows": np.bincount(cells.indices)})
    frequent = counts.sort_by([("rows", "descending"), ("name", "ascending")])[:MAX_CATEGORIES]
    return Column(name, sorted({*frequent["name"].to_pylist(), *needed}))


def encode_columns(where: object, columns: Sequence[Column], values: Sequence[Cells]) -> np.ndarray:
    """The features. A category that is not among its column's sets none of them."""
    starts = np.cumsum([0, *(len(column.feature_names) for column in columns)])
    check_room(where, 4 * len(values[0]) * int(starts[-1]))
    x = np.zeros((len(values[0]), starts[-1]), np.float32)
    for start, column, cells in zip(starts[:-1], columns, values, strict=True):
        if not isinstance(cells, np.ndarray):
            kept = pa.array(column.categories, cells.dictionary.type)
            places = np.asarray(pc.index_in(cells.dictionary, kept).fill_null(-1).take(cells.indices))
            x[places >= 0, start + places[places >= 0]] = 1
        elif column.marks_gaps:
            x[:, start], x[:, start + 1] = np.nan_to_num(cells, nan=column.fill or 0), np.isnan(cells)
        else:
            x[:, start] = cells
    return x
