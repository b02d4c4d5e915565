"""Turns node ids, which are text, into node numbers."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastfagcn.data.errors import shown
from fastfagcn.data.id_table import factorize
from fastfagcn.data.table import Table, first, is_blank, matches

INTEGER = r"^(0|-?[1-9]\d{0,17})$"
# Not 1.000, which may be a thousand.
_FLOAT = r"^((0|[1-9]\d*)\.(00?|0{4,})|\d(\.\d+)?[eE]\+\d\d)$"


class Coded(NamedTuple):
    """Columns of ids as `(columns, rows)` codes into `texts`, so that most work is done once for each id.

    Texts other than integers are in order of appearance, row by row, or of the node table.
    Unless `distinct`, one may repeat, as its cells differed in padding or quotes.
    """

    codes: np.ndarray
    texts: pa.Array
    distinct: bool = False

    def first_cell(self, wanted: np.ndarray) -> tuple[int, int, str] | None:
        """The row, column and id of the first cell whose text the mask `wanted` selects."""
        if not wanted.any():
            return None
        if (cell := first(wanted[self.codes].T.ravel())) is None:
            return None
        row, column = divmod(cell, len(self.codes))
        return row, column, self.texts[int(self.codes[column, row])].as_py()

    def recode(self, numbers: np.ndarray) -> np.ndarray:
        """Replace each code by its number, in place."""
        if not np.array_equal(numbers, np.arange(len(numbers))):
            for block in np.array_split(self.codes.ravel(), self.codes.size // 2**16 + 1):
                block[:] = numbers.take(block)
        return self.codes


def encode(table: Table, columns: Sequence[int]) -> Coded:
    values = [table.columns[column] for column in columns]
    if all(pa.types.is_signed_integer(column.type) and not column.null_count for column in values):
        values = [column.cast(pa.int64()) for column in values]
    else:
        values = [table.raw_text(column).cast(pa.large_string()) for column in columns]
    cells = pa.concat_arrays([column.combine_chunks() for column in values])
    coded = pc.dictionary_encode(cells.take(np.arange(len(cells)).reshape(len(columns), -1).T.ravel()))
    codes = np.asarray(coded.indices).reshape(-1, len(columns)).T.copy()
    return Coded(codes, table.clean(coded.dictionary.cast(pa.string())))


def node_ids(table: Table, column: int) -> pa.Array:
    """A column of ids, each there once."""
    ids = table.text(column).combine_chunks()
    if (row := first(is_blank(ids))) is not None:
        raise table.error(row, column, "the id is missing")
    codes = factorize(ids)
    # Codes count up in order of appearance, so the first that lags behind its row is the first repeat.
    if (row := first(codes != np.arange(len(codes)))) is not None:
        raise table.error(row, column, f"the id {shown(ids[row])} repeats that of {table.place(codes[row])}")
    return ids


def look_up(texts: pa.Array, ids: pa.Array) -> np.ndarray:
    """The position of each text among distinct `ids`, or -1. An exact match beats one in `plain_spelling`."""
    if texts.equals(ids):
        return np.arange(len(ids), dtype=np.int32)
    nodes = factorize(pa.concat_arrays([ids, texts]))[len(ids) :]
    nodes[nodes >= len(ids)] = -1
    missed = np.flatnonzero(nodes < 0)
    if len(missed):
        spellings = plain_spelling(ids)
        found = np.asarray(pc.index_in(plain_spelling(texts.take(missed)), value_set=spellings).fill_null(-1))
        if (found >= 0).any():
            codes = factorize(spellings)
            nodes[missed] = np.where(np.bincount(codes)[codes[found]] == 1, found, -1)
    return nodes


def plain_spelling(texts: pa.Array) -> pa.Array:
    """Undo what programs do to an id unasked: decomposed accents, no-break spaces, 12.0 and 1.2e+01."""
    odd = matches(texts, rf"[^\x00-\x7f]|{_FLOAT}")
    if not odd.any():
        return texts
    plain = pa.array(map(_plain_spelling, texts.filter(odd).to_pylist()), texts.type)
    return pc.replace_with_mask(texts, pa.array(odd), plain)


def _plain_spelling(text: str) -> str:
    if re.match(_FLOAT, text, re.ASCII) and (number := float(text)).is_integer() and number < 2**53:
        return str(int(number))
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ")


def near_miss(text: str, ids: pa.Array) -> str:
    """A remark for a message, if an id differs from `text` only in letter case or leading zeros."""

    def loose(texts: pa.Array) -> pa.Array:
        return pc.utf8_ltrim(pc.utf8_lower(texts), "0")

    node = pc.index(loose(ids), loose(pa.array([text]))[0]).as_py()
    return f", which has {shown(ids[node])}; ids are compared as text" if node >= 0 else ""


def number_nodes(texts: pa.Array, *, distinct: bool = False) -> tuple[np.ndarray, pa.Array]:
    """Node numbers for `texts` and the distinct ids: sorted if all are integers, or as they come."""
    if (numbers := as_integers(texts)) is not None:
        if (numbers[1:] > numbers[:-1]).all():
            return np.arange(len(texts), dtype=np.int32), texts
        ids, nodes = np.unique(numbers, return_inverse=True)
        return nodes.astype(np.int32), pa.array(ids).cast(pa.string())
    if distinct:
        return np.arange(len(texts), dtype=np.int32), texts
    coded = pc.dictionary_encode(texts)
    return np.asarray(coded.indices), coded.dictionary


def as_integers(texts: pa.Array) -> np.ndarray | None:
    """The numbers, if each text is an integer written the one plain way."""
    if not matches(texts[:100], INTEGER).all():
        return None
    try:
        numbers = texts.cast(pa.int64())
    except pa.ArrowInvalid:
        return None
    return np.asarray(numbers) if numbers.cast(texts.type).equals(texts) else None


def stored_ids(ids: pa.Array) -> np.ndarray | None:
    """Ids as a `Dataset` holds them: None if they are 0 to n - 1."""
    if all(part.equals(pa.array(np.arange(len(part))).cast(ids.type)) for part in (ids[:100], ids)):
        return None
    return ids.to_numpy(zero_copy_only=False)
