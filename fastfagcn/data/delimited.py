"""Reads delimited text with Arrow. Every cell stays text, so that an id such as 007 or NA survives.

Callers look at `first_rows` under each delimiter to decide where the table begins, and then `read` it.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fastfagcn.data.errors import DataError, check_room, reading, shown
from fastfagcn.data.table import FORMULA, Table, column_name, first, is_blank, matches
from fastfagcn.data.text_file import COPIES_OF_TEXT, MAX_LINE_BYTES, line_at

# In order of preference: a comma may be a decimal mark, and a space part of a name.
DELIMITERS = ("\t", ";", ",", "|", " ")
COMMENT = r"^\s*[#%]+(\s|$)"
MAX_COLUMNS = 100_000
# Beside its text, a cell takes 8 bytes for where it starts, and about 16 on its way to a feature or a node.
_BYTES_FOR_A_CELL = 24

# Arrow accepts a quote that is never closed. So a last row starts with this mark, and must come out whole.
# Unicode keeps these characters out of text. A NUL will not do: up to pyarrow 25, the fast scan stops at one.
_END_MARK = "\ufdd0\ufdd1"


class Row(NamedTuple):
    """One of a file's first rows. `cells` stops at the last filled one, and `width` counts them all."""

    line: int
    last_line: int
    cells: list[str]
    width: int
    is_comment: bool


def usual_width(widths: Sequence[int]) -> int:
    """The most frequent width; in a tie the later, since titles come first."""
    return mode(reversed(widths)) if widths else 0


def looks_tabular(rows: Sequence[Row]) -> bool:
    widths = [row.width for row in rows if not row.is_comment]
    return usual_width(widths) > 1 and 2 * sum(width > 1 for width in widths) >= len(widths)


def comment_rows(cells: pa.ChunkedArray) -> np.ndarray:
    """The rows whose cell begins a comment. The pattern is slow, so it sees only the cells that may."""
    marked = pc.or_(pc.starts_with(cells, "#"), pc.starts_with(cells, "%"))
    return np.flatnonzero(marked)[matches(cells.filter(marked), COMMENT)]


class DelimitedFile:
    def __init__(self, path: Path, content: bytes | bytearray) -> None:
        self.path, self._content = path, content
        self.first_lines = list(self._sample_lines())
        if not "".join(self.first_lines).strip():
            raise DataError(f"{path}: is empty")
        self._has_quotes = any('"' in text and not re.match(COMMENT, text) for text in self.first_lines)

    def first_rows(self, delimiter: str) -> list[Row]:
        """The first rows that are not blank."""
        raw_rows = dict(self._split(self.first_lines, delimiter))
        cleaned = iter(_clean(pa.array(chain(*raw_rows.values()), pa.string())).to_pylist())
        rows, line = [], 1
        for last_line, raw in raw_rows.items():
            cells = list(islice(cleaned, len(raw)))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                is_comment = _is_comment(raw[: len(cells)])
                # A header may be commented out, as SNAP and numpy.savetxt write it.
                if is_comment and len(cells) > 1:
                    cells[0] = cells[0].lstrip("#% ")
                    cells = cells if cells[0] else cells[1:]
                rows.append(Row(line, last_line, cells, len(raw), is_comment))
            line = last_line + 1
        return rows

    def read(self, delimiter: str, line: int, names: Sequence[str], fewest: int | None = None) -> Table:
        """The table that starts on `line`, without blank rows. Further columns must be empty.

        If rows need only the `fewest` cells, they may have any number more.
        """
        widths = [row.width for row in self.first_rows(delimiter) if row.line >= line and not row.is_comment]
        width = max(len(names), usual_width(widths))
        columns, lines = self._read_rows(delimiter, line, width, fewest or len(names), bool(fewest))
        # Most files have no padding, quotes or escapes at all, which is quicker to see in the bytes.
        marks = b" \t\v\f\"'".replace(delimiter.encode(), b"")
        if not self._content.isascii() or any(mark in self._content for mark in marks):
            clean = partial(_clean, still_quoted=self._is_aligned(delimiter))
            columns = [pa.chunked_array(map(clean, column.chunks), column.type) for column in columns]
        for width, column in enumerate(columns[len(names) :], len(names) + 1):
            if not fewest and (row := first(~is_blank(column))) is not None:
                raise self._width_error(lines[row], width, len(names))
        table = Table(self.path, list(map(column_name, names)), columns[: len(names)], lines, delimiter)
        return table.without(table.blank_rows(range(len(names))))

    def _sample_lines(self) -> Iterator[str]:
        """Enough lines to hold 100 rows, or 10 if they are long."""
        lines = io.TextIOWrapper(io.BytesIO(self._content), "utf-8", newline="")
        filled = size = 0
        for line, text in enumerate(islice(lines, 10_000), 1):
            unquoted = re.sub('"[^"]*("|$)', "", text)
            if max(len(unquoted.split()) - 1, *map(unquoted.count, DELIMITERS[:-1])) >= MAX_COLUMNS:
                raise DataError(f"{self.path}, line {line}: has over {MAX_COLUMNS} columns; save it as .npz")
            yield text
            size += len(text)
            filled += bool(text.strip()) and not re.match(COMMENT, text)
            if filled >= 100 or (filled >= 10 and size > 1 << 18):
                return

    def _is_aligned(self, delimiter: str) -> bool:
        """Whether any run of spaces and tabs separates two cells. It does, unless quotes may enclose one."""
        return delimiter == " " and not self._has_quotes

    def _split(self, lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """The last line and the cells of a few rows that may differ in width, which Arrow does not allow."""
        if self._is_aligned(delimiter):
            yield from enumerate(map(str.split, lines), 1)
            return
        reader = csv.reader(lines, delimiter=delimiter)
        # Under the wrong delimiter a long line is one cell, which the csv module refuses.
        with suppress(csv.Error):
            for cells in reader:
                yield reader.line_num, cells

    def _read_rows(
        self, delimiter: str, line: int, width: int, needed: int, is_ragged: bool
    ) -> tuple[list[pa.ChunkedArray], np.ndarray]:
        """`width` columns and each row's line. Rows may lack the empty cells after the first `needed`."""
        mended: dict[int, list[str]] = {}
        faults: list[pa.csv.InvalidRow] = []

        def mend(row: pa.csv.InvalidRow) -> str:
            if not faults:
                _, cells = next(self._split([row.text], delimiter), (1, [row.text]))
                if not "".join(cells).strip() or _is_comment(cells):
                    cells = [""] * needed
                has_surplus = not is_ragged and "".join(cells[needed:]).strip()
                if _END_MARK in row.text or len(cells) < needed or has_surplus:
                    faults.append(row)
                else:
                    mended[row.number - 1] = (cells + [""] * width)[:width]
            return "skip"

        options = pa.csv.ParseOptions(
            delimiter=delimiter,
            quote_char=False if self._is_aligned(delimiter) else '"',
            newlines_in_values=b'"' in self._content,
            ignore_empty_lines=False,
            invalid_row_handler=mend,
        )
        columns = _insert_rows(self._parse(line, width, options), mended).columns
        # Each row takes one line, and one more for each line break in its quoted cells.
        spans = np.broadcast_to(1, len(columns[0]))
        if b'"' in self._content:
            newline = "\n" if b"\n" in self._content else "\r"
            spans = spans + sum(np.asarray(pc.count_substring(column, newline)) for column in columns)
        for fault in faults:
            line += spans[: fault.number - 1].sum()
            if _END_MARK in fault.text:
                raise self._quote_error(line)
            raise self._width_error(line, fault.actual_columns, needed, fault.text)
        lines = np.cumsum(spans)
        lines -= spans
        lines += line
        if columns[0][-1].as_py() != _END_MARK:
            raise self._quote_error(lines[-1])
        return [column[:-1] for column in columns], lines[:-1]

    def _parse(self, line: int, width: int, options: pa.csv.ParseOptions) -> pa.Table:
        start = len("".join(self.first_lines[: line - 1]).encode())
        body = memoryview(self._content)[start:]
        text = _single_spaced(body) if self._is_aligned(options.delimiter) else body
        ending = b"" if self._content.endswith(b"\n") else b"\n"
        ending += f"{_END_MARK}{options.delimiter * (width - 1)}\n".encode()
        check_room(
            self.path,
            COPIES_OF_TEXT * len(text)
            + _BYTES_FOR_A_CELL * width * line_at(self._content, len(self._content)),
        )
        # A copy in Arrow's own memory, because its threads can outlive the interpreter.
        # The system's allocator gives it back as soon as it is freed.
        copy = pa.allocate_buffer(len(text) + len(ending), pa.system_memory_pool())
        pa.FixedSizeBufferWriter(copy).writelines([text, ending])
        names = list(map(str, range(width)))
        # Only the serial reader numbers the rows that it rejects. A block must hold any line.
        serial = pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=2 * MAX_LINE_BYTES)
        as_text = pa.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False
        )
        with reading(self.path):
            try:
                return pa.csv.read_csv(copy, serial, options, as_text)
            except pa.ArrowInvalid as error:
                if "straddl" not in str(error):
                    raise
                # A quoted cell outgrew a block. Arrow does not say where, so blame the longest.
                cells = re.finditer(rb'"[^"]*"?', body)
                opening = start + max(cells, key=lambda cell: cell.end() - cell.start()).start()
                raise self._quote_error(line_at(self._content, opening)) from None

    def _quote_error(self, line: int) -> DataError:
        return DataError(f"{self.path}, line {line}: a quote is never closed; the file may be truncated")

    def _width_error(self, line: int, found: int, expected: int, text: str = "") -> DataError:
        cause = "a value is missing, or the file is truncated"
        if found > expected:
            cause = "a column has no name, or a value with the delimiter in it needs quotes"
        cells = f"{found} cell{'s' * int(found != 1)}" + (f" ({shown(text)})" if text else "")
        return DataError(f"{self.path}, line {line}: has {cells} where {expected} are expected; {cause}")


def _is_comment(cells: Sequence[str]) -> bool:
    """With several cells, "#python" is an id and only "# python" begins a comment."""
    return bool(re.match(COMMENT if len(cells) > 1 else r"\s*[#%]", cells[0]))


def _single_spaced(text: memoryview) -> pa.Buffer:
    """One space between cells, and none around a line."""
    spaced = pa.scalar(bytes(text).translate(bytes.maketrans(b"\t\v\f", b"   ")).strip(b" "), "large_binary")
    return pc.replace_substring_regex(spaced, r" *([\r\n]) +| +([\r\n])|( ) +", r"\1\2\3").as_buffer()


def _insert_rows(table: pa.Table, rows: dict[int, list[str]]) -> pa.Table:
    """`table` with each of `rows` at the position that is its key."""
    if not rows:
        return table
    positions = np.append(np.delete(np.arange(len(table) + len(rows)), list(rows)), list(rows))
    inserted = pa.table(list(zip(*rows.values(), strict=True)), schema=table.schema)
    return pa.concat_tables([table, inserted]).take(np.argsort(positions, kind="stable"))


def _clean(cells: pa.Array, *, still_quoted: bool = False) -> pa.Array:
    """What cells stand for, without padding, escapes, and the quotes that the parser has left."""
    trimmed = pc.utf8_trim_whitespace(cells)
    if pc.any(pc.starts_with(trimmed, '"')).as_py():
        # The parser sees no quotes in `a, "b"`, because of the space before them.
        quoted = r'^"([^"]*)"$' if still_quoted else r'^\s+"([^"]*)"\s*$'
        trimmed = pc.utf8_trim_whitespace(pc.replace_substring_regex(cells, quoted, r"\1"))
    if pc.any(pc.starts_with(trimmed, "'")).as_py():
        trimmed = pc.replace_substring_regex(trimmed, f"^'({FORMULA})", r"\1", max_replacements=1)
    return cells if trimmed.equals(cells) else trimmed  # Most cells are clean, and need not be held twice.
