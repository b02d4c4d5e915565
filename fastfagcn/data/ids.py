"""Turns node ids, which are text, into node numbers."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastfagcn.data.errors import shown
from fastfagcn.data.table import Table, first, is_blank, matches

INTEGER = r"^(0|-?[1-9]\d{0,17})$"
# Not 1.000, which may be a thousand.
_FLOAT = r"^((0|[1-9]\d*)\.(00?|0{4,})|\d(\.\d+)?[eE]\+\d\d)$"


class Coded(NamedTuple):
    """Columns of ids: `texts[k]` is the id of each cell whose code is `slots[k]`."""

    codes: np.ndarray
    slots: np.ndarray
    texts: pa.Array

    def spread(self, values: np.ndarray) -> np.ndarray:
        """One value for each cell, from one for each text."""
        by_code = np.zeros(self.slots.max(initial=0) + 1, values.dtype)
        by_code[self.slots] = values
        return by_code[self.codes]

    def first_cell(self, wanted: np.ndarray) -> tuple[int, int, str] | None:
        """The row, column and id of the first cell whose text the mask `wanted` selects."""
        if not wanted.any():
            return None
        row, column = divmod(int(self.spread(wanted).T.argmax()), len(self.codes))
        return row, column, self.texts[int(self.slots.searchsorted(self.codes[column, row]))].as_py()


def encode(table: Table, columns: Sequence[int]) -> Coded:
    """Code the cells, so that all further work is done once for each distinct id."""
    codes = np.empty((len(columns), len(table)), np.int32)
    if all(_fill_small_integers(table.columns[c], out) for c, out in zip(columns, codes, strict=True)):
        if codes.max(initial=0) > 8 * codes.size + (1 << 20):
            numbers = pc.dictionary_encode(pa.array(codes.ravel()))
            return _coded(
                np.asarray(numbers.indices).reshape(codes.shape), numbers.dictionary.cast(pa.string())
            )
        present = np.zeros(codes.max(initial=0) + 1, bool)
        present[codes] = True
        slots = np.flatnonzero(present)
        return Coded(codes, slots, pa.array(slots).cast(pa.string()))
    cells = pa.chunked_array([chunk for c in columns for chunk in table.raw_text(c).chunks], pa.string())
    chunks = pc.dictionary_encode(cells).chunks
    np.concatenate([np.asarray(chunk.indices) for chunk in chunks], out=codes.ravel())
    return _coded(codes, table.clean(chunks[-1].dictionary))


def _coded(codes: np.ndarray, texts: pa.Array) -> Coded:
    return Coded(codes, np.arange(len(texts)), texts)


def _fill_small_integers(column: pa.ChunkedArray, out: np.ndarray) -> bool:
    """Fill `out` if each cell is a whole number below 2**31 without leading zeros, which spares hashing."""
    start = 0
    for chunk in column.chunks if len(column) else ():
        if chunk.null_count:
            return False
        if pa.types.is_string(chunk.type):
            padded = pc.and_(pc.starts_with(chunk, "0"), pc.greater(pc.binary_length(chunk), 1))
            if pc.ascii_is_decimal(chunk).false_count or padded.true_count:
                return False
        elif not pa.types.is_integer(chunk.type):
            return False
        try:
            out[start : start + len(chunk)] = chunk.cast(pa.int32())
        except pa.ArrowInvalid:
            return False
        start += len(chunk)
    return out.min(initial=0) >= 0


def node_ids(table: Table, column: int) -> pa.Array:
    """A column of ids, each there once."""
    ids = table.text(column).combine_chunks()
    if (row := first(is_blank(ids))) is not None:
        raise table.error(row, column, "the id is missing")
    codes = np.asarray(pc.dictionary_encode(ids).indices)
    # Codes count up in order of appearance, so the first that lags behind its row is the first repeat.
    if (row := first(codes != np.arange(len(codes)))) is not None:
        raise table.error(row, column, f"the id {shown(ids[row])} repeats that of {table.place(codes[row])}")
    return ids


def look_up(texts: pa.Array, ids: pa.Array) -> np.ndarray:
    """The position of each text in `ids`, or -1. Failing an exact match, one in `plain_spelling` serves."""
    nodes = np.array(pc.index_in(texts, value_set=ids).fill_null(-1), dtype=np.int32)
    missed = np.flatnonzero(nodes < 0)
    if len(missed):
        spellings = plain_spelling(ids)
        found = np.asarray(pc.index_in(plain_spelling(texts.take(missed)), value_set=spellings).fill_null(-1))
        if (found >= 0).any():
            codes = np.asarray(pc.dictionary_encode(spellings).indices)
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


def number_nodes(texts: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Node numbers for `texts` and the distinct ids: sorted if all are integers, or as they come."""
    coded = pc.dictionary_encode(texts)
    nodes, ids = np.asarray(coded.indices), coded.dictionary
    if not all_integers(ids):
        return nodes, ids
    numbers = ids.cast(pa.int64())
    return (np.asarray(pc.rank(numbers)) - 1).astype(np.int32)[nodes], ids.take(pc.sort_indices(numbers))


def all_integers(texts: pa.Array) -> bool:
    return not any(pc.match_substring_regex(part, INTEGER).false_count for part in (texts[:100], texts[100:]))


def stored_ids(ids: pa.Array) -> np.ndarray | None:
    """Ids as a `Dataset` holds them: None if they are 0 to n - 1."""
    if ids.equals(pa.array(np.arange(len(ids))).cast(ids.type)):
        return None
    return ids.to_numpy(zero_copy_only=False)
