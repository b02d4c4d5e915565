"""Turns node ids, which are text, into node numbers."""

import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastfagcn.data.errors import shown
from fastfagcn.data.table import Table, first, is_blank, matches

_INTEGER = r"^(0|-?[1-9]\d{0,17})$"
# Such as 12.0 and 1.2e+01, but not 1.000, which may be a thousand.
_FLOAT = r"^((0|[1-9]\d*)\.(00?|0{4,})|\d(\.\d+)?[eE]\+\d\d)$"


class Nodes(NamedTuple):
    """The ids of a node table. If it `is_partial`, the edges may name further nodes.

    Where no header or ids show which rows are nodes, an edge must name the `doubtful_row`.
    """

    path: Path
    ids: pa.Array
    is_partial: bool = False
    doubtful_row: int | None = None


def node_ids(table: Table, column: int) -> pa.Array:
    """A column of ids, each there once."""
    ids = table.text(column).combine_chunks()
    if (row := first(is_blank(ids))) is not None:
        raise table.error(row, column, "the id is missing")
    codes = np.asarray(ids.dictionary_encode().indices)
    # Codes count up in order of appearance, so the first that lags behind its row is the first repeat.
    if (row := first(codes != np.arange(len(codes)))) is not None:
        raise table.error(row, column, f"the id {shown(ids[row])} repeats that of {table.place(codes[row])}")
    return ids


def look_up(texts: pa.Array, ids: pa.Array) -> np.ndarray:
    """The position of each text among distinct `ids`, or -1. An exact match beats one in `plain_spelling`."""
    nodes = np.array(pc.index_in(texts, value_set=ids).fill_null(-1))
    missed = np.flatnonzero(nodes < 0)
    if len(missed):
        spellings = plain_spelling(ids)
        found = np.asarray(pc.index_in(plain_spelling(texts.take(missed)), value_set=spellings).fill_null(-1))
        if (found >= 0).any():
            # A spelling that two ids share matches neither.
            codes = np.asarray(spellings.dictionary_encode().indices)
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


def near_misses(texts: pa.Array, ids: pa.Array) -> pa.Array:
    """For each text, an id that differs from it only in letter case or leading zeros, or null."""
    loose_texts, loose_ids = (pc.utf8_ltrim(pc.utf8_lower(side), "0") for side in (texts, ids))
    return ids.take(pc.index_in(loose_texts, value_set=loose_ids))


def nodes_from_edges(texts: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Each text's node and each node's id: in numeric order if all are integers, or else as they come."""
    if (numbers := as_integers(plain_spelling(texts))) is not None:
        ids, nodes = np.unique(numbers, return_inverse=True)
        return nodes.astype(np.int32), pa.array(ids).cast(pa.string())
    # Unicode's two forms of an accent name one node, which keeps the spelling that comes first.
    nodes = np.asarray(pc.utf8_normalize(texts, "NFD").dictionary_encode().indices)
    return nodes, texts.take(np.unique(nodes, return_index=True)[1])


def as_integers(texts: pa.Array) -> np.ndarray | None:
    """The numbers, if each text is an integer without a plus sign or leading zeros."""
    if not matches(texts[:100], _INTEGER).all():
        return None
    try:
        numbers = texts.cast(pa.int64())
    except pa.ArrowInvalid:
        return None
    return np.asarray(numbers) if numbers.cast(texts.type).equals(texts) else None


def stored_ids(ids: pa.Array) -> np.ndarray | None:
    """Ids as a `Dataset` holds them: None if they are 0 to n - 1."""
    if ids.equals(pa.array(np.arange(len(ids))).cast(ids.type)):
        return None
    return ids.to_numpy(zero_copy_only=False)
