"""The fast way through an edge list whose lines all look alike, as in nearly any large file.

Blocks of the file are cut into cells and coded on several threads, so the text is never held whole.
Blank lines and comments are skipped. Whatever else is irregular makes this reader decline; the general one
then reads the file, or says what is wrong.
"""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import BinaryIO, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastfagcn.data.delimited import COMMENT, MAX_LINE_BYTES, DelimitedFile
from fastfagcn.data.edge_layout import Layout
from fastfagcn.data.id_table import MAX_KEY_BYTES, PADDING, IdTable, keys_of, words_at
from fastfagcn.data.ids import Coded
from fastfagcn.data.table import clean_cells, holds_any, matches

_BLOCK_BYTES = 1 << 19
_BLOCKS_PER_ROUND = 16
_MAX_THREADS = 8
_DIGITS = 8
_EVERY_BYTE = 0x0101010101010101

T = TypeVar("T")


class _Irregular(Exception):
    pass


@dataclass(frozen=True)
class EdgeLines:
    """The line of each edge, worked out on demand from the number of edges above each line without one."""

    first: int
    count: int
    edges_above: np.ndarray

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, edge: int) -> int:
        return self.first + edge + int(self.edges_above.searchsorted(edge, "right"))


def read_regular_edges(
    file: DelimitedFile, layout: Layout, ids: pa.Array | None
) -> tuple[Coded, EdgeLines] | None:
    """The sources and targets with their lines, or None."""
    scan = _Scan(file, layout, ids)
    for read in (_read_integers, partial(_read_texts, ids=ids)):
        with suppress(_Irregular):
            coded = read(scan)
            return coded, EdgeLines(layout.line, coded.codes.shape[1], np.concatenate(scan.edges_above))
    return None


def _read_integers(scan: "_Scan") -> Coded:
    """Small plain integers need no hashing."""
    # Only the pages that are written to take up memory.
    present = np.zeros(10**_DIGITS, bool)

    def parse(block: bytes, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, int]:
        numbers = _parse_digits(block, starts, lengths)
        present[numbers] = True
        return numbers.astype(np.int32), int(numbers.max())

    parts = list(scan.map(parse))
    size = max((largest for _, largest in parts), default=-1) + 1
    numbers = np.flatnonzero(present[:size])
    coded = Coded(_side_by_side([part for part, _ in parts]), pa.array(numbers).cast(pa.string()), True)
    if len(numbers) < size:
        ranks = np.zeros(size, np.int32)
        ranks[numbers] = np.arange(len(numbers))
        coded.recode(ranks)
    return coded


def _read_texts(scan: "_Scan", ids: pa.Array | None) -> Coded:
    # The size is a guess, which only spares the table some growing.
    table = IdTable(expected=min(scan.file.size // 128, 1 << 20) if ids is None else len(ids))
    if ids is not None:
        # The codes are then the node numbers.
        table.add_texts(ids)

    def look_up(block: bytes, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, ...]:
        keys = keys_of(block, starts, lengths)
        codes = table.find(keys)
        missed = np.flatnonzero(codes < 0)
        return codes, missed, keys.take(missed, axis=0)

    parts = []
    for codes, missed, keys in scan.map(look_up):
        if len(missed):
            codes[missed] = table.add(keys)
        parts.append(codes)
    try:
        cells = table.texts().cast(pa.string())
    except pa.ArrowInvalid:
        raise _Irregular from None
    texts = clean_cells(_unquoted(cells))
    return Coded(_side_by_side(parts), texts, distinct=texts is cells)


class _Scan:
    """Passes over the edges of a file. After one, `edges_above` has a count for each line without an edge."""

    def __init__(self, file: DelimitedFile, layout: Layout, ids: pa.Array | None) -> None:
        self.file, self._layout = file, layout
        self.edges_above: list[np.ndarray] = []
        self._newline = b"\r\n" if file.first_lines[0].endswith("\r\n") else b"\n"
        self._separators = layout.delimiter.encode() * (len(layout.names) - 1) + self._newline
        filler = rf"[ \t{layout.delimiter}]*"
        # If an id looks like a comment, only the general reader can tell the two apart.
        if ids is None or not (holds_any(ids, b"#%") and matches(ids, COMMENT).any()):
            filler += rf'|[#%]+(?:[ \t][^"\0\r\n]*|[^"\0\s{layout.delimiter}]*)'
        self._filler = re.compile(rf"\n(?:{filler})\r?(?=\n)".encode())

    def map(self, work: Callable[[bytes, np.ndarray, np.ndarray], T]) -> Iterator[T]:
        """`work(block, starts, lengths)` for the ends in each block, in order.

        No thread is at work while a result is yielded, so the caller may change what `work` reads.
        """

        def run(block: bytes) -> tuple[list[T], int, np.ndarray]:
            above = np.empty(0, np.int64)
            try:
                ends = _find_ends(block, self._separators, self._layout)
                is_plain = not _has_line_starting_with(block, b"#%")
            except _Irregular:
                is_plain = False
            if not is_plain:
                block, above = self._without_filler(block)
                if block == PADDING:
                    return [], 0, above
                ends = _find_ends(block, self._separators, self._layout)
            return [work(block, *ends)], len(ends[0]) // 2, above

        self.edges_above, edges = [np.empty(0, np.int64)], 0
        threads = min(pa.cpu_count(), _MAX_THREADS)
        with self.file.open(self._layout.line) as stream, ThreadPoolExecutor(threads) as pool:
            blocks, count = _blocks(stream, self._newline), 1
            while outcomes := list(pool.map(run, islice(blocks, count))):
                for results, found, above in outcomes:
                    self.edges_above.append(edges + above)
                    edges += found
                    yield from results
                count = min(2 * count, _BLOCKS_PER_ROUND)

    def _without_filler(self, block: bytes) -> tuple[bytes, np.ndarray]:
        """The block without its blank lines and comments, and the number of edges above each of those."""
        text = b"\n" + block.removesuffix(PADDING)
        try:
            text.decode()
        except UnicodeDecodeError:
            raise _Irregular from None
        parts = self._filler.split(text)
        above = np.cumsum([part.count(b"\n") for part in parts[:-1]], dtype=np.int64)
        return b"".join([*parts, PADDING])[1:], above


def _has_line_starting_with(block: bytes, marks: bytes) -> bool:
    # The search for one byte is much the quickest, and nearly always settles it.
    return any(mark in block and (block[0] == mark or bytes([ord("\n"), mark]) in block) for mark in marks)


def _blocks(stream: BinaryIO, newline: bytes) -> Iterator[bytes]:
    """Whole lines, with padding after them."""
    while block := stream.read(_BLOCK_BYTES):
        rest = stream.readline(MAX_LINE_BYTES)
        if len(rest) == MAX_LINE_BYTES:
            raise _Irregular
        if rest:
            yield b"".join([block, rest, b"" if rest.endswith(b"\n") else newline, PADDING])
        elif block := block.rstrip(b"\r\n"):
            # Blank lines at the very end move no edge to another line.
            yield block + newline + PADDING


def _find_ends(block: bytes, separators: bytes, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """The start and length of each line's source and target in turn."""
    text = np.frombuffer(block, np.uint8)
    is_stop = text <= ord("\r")
    is_stop |= text == separators[0]
    stops = np.flatnonzero(is_stop)
    width = len(separators)
    if text.take(stops).tobytes() != separators * (len(stops) // width):
        raise _Irregular
    starts = np.empty_like(stops)
    starts[0] = 0
    np.add(stops[:-1], 1, out=starts[1:])
    lengths = np.subtract(stops, starts, out=stops)
    if separators.endswith(b"\r\n") and lengths[width - 1 :: width].any():
        raise _Irregular
    # Quotes around ids are checked later, once for each id. In other columns they could hide a line break.
    if len(layout.names) > 2 and b'"' in block:
        raise _Irregular
    if width > 2 or layout.ends != (0, 1):
        starts, lengths = (a.reshape(-1, width).take(layout.ends, axis=1).ravel() for a in (starts, lengths))
    if lengths.min() == 0 or lengths.max() > MAX_KEY_BYTES:
        raise _Irregular
    return starts, lengths


def _parse_digits(block: bytes, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Cells of up to eight digits, without leading zeros, as int64. Each is worked on as one word."""
    if lengths.max() > _DIGITS:
        raise _Irregular
    words = words_at(block, starts, 1).ravel()
    words ^= np.uint64(ord("0") * _EVERY_BYTE)
    if ((words.astype(np.uint8) == 0) & (lengths > 1)).any():
        raise _Irregular
    # The first digit is the lowest byte, so this drops what follows the cell and puts zeros in front.
    words <<= ((_DIGITS - lengths) * 8).view(np.uint64)
    if words.view(np.uint8).max() > 9:
        raise _Irregular
    # Join neighbouring digits, then pairs, then fours.
    for bits, scale, keep in ((8, 10, 0x00FF00FF00FF00FF), (16, 100, 0x0000FFFF0000FFFF), (32, 10_000, 0)):
        words *= np.uint64((scale << bits) + 1)
        words >>= np.uint64(bits)
        if keep:
            words &= np.uint64(keep)
    return words.view(np.int64)


def _side_by_side(parts: list[np.ndarray]) -> np.ndarray:
    """A `(2, E)` array from blocks in which sources and targets alternate."""
    codes = np.empty((2, sum(map(len, parts)) // 2), np.int32)
    return np.concatenate([part.reshape(-1, 2).T for part in parts], axis=1, out=codes) if parts else codes


def _unquoted(texts: pa.Array) -> pa.Array:
    if not holds_any(texts, b'"'):
        return texts
    if pc.match_substring_regex(texts, r'^("[^"]*"|[^"].*)$').false_count:
        raise _Irregular
    return pc.if_else(pc.starts_with(texts, '"'), pc.utf8_slice_codeunits(texts, 1, -1), texts)
