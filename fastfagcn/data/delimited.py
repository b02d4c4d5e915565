"""Parses delimited text. Every cell stays text, so that an id such as 007 or NA survives.

The readers of edge lists and node tables look at the first rows under each delimiter to decide where the
table begins; Arrow then parses the rest in one pass.
"""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fastfagcn.data.errors import DataError, reading, shown
from fastfagcn.data.table import Table, clean_cells, column_name, first, holds_any, is_blank, matches

SPACES = " "
# In order of preference: a comma may be a decimal mark, and a space part of a name.
DELIMITERS = ("\t", ";", ",", "|", SPACES)
COMMENT = r"^\s*[#%]+(\s|$)"
MAX_LINE_BYTES = 1 << 24
MAX_COLUMNS = 100_000

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)")
# Appended as a last row. If it does not come out of the parser, an open quote has swallowed it.
_END = "\0"


class Row(NamedTuple):
    """One of a file's first rows: its lines, and its trimmed cells up to the last filled one."""

    line: int
    last_line: int
    cells: list[str]
    width: int
    is_comment: bool


def plain_name(path: Path) -> Path:
    """`path` without the suffix of its compression."""
    return path.with_suffix("") if path.suffix.lower() in _OPENERS else path


def _open(path: Path) -> BinaryIO:
    return _OPENERS.get(path.suffix.lower(), open)(path, "rb")


def read_text_bytes(path: Path) -> bytes:
    """The decompressed contents of a UTF-8 file, without a byte-order mark."""
    with reading(path), _open(path) as file:
        return _checked_text(path, file.read().removeprefix(codecs.BOM_UTF8), 1)


def _checked_text(path: Path, content: bytes, line: int) -> bytes:
    fault = content.find(b"\0")
    try:
        if not content.isascii():
            content.decode()
    except UnicodeDecodeError as error:
        fault = error.start
    if fault >= 0:
        line += content.count(b"\n", 0, fault)
        raise DataError(f'{path}, line {line}: is not UTF-8 text; from a spreadsheet, save it as "CSV UTF-8"')
    return content


def usual(values: Sequence[int]) -> int:
    """The most frequent value; in a tie the later, since titles come first."""
    return Counter(reversed(values)).most_common(1)[0][0] if values else 0


def looks_tabular(rows: Sequence[Row]) -> bool:
    widths = [row.width for row in rows if not row.is_comment]
    return usual(widths) > 1 and 2 * sum(width > 1 for width in widths) >= len(widths)


class DelimitedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path), _open(path) as stream:
            # A pipe can be read only once.
            self._piped = None if path.is_file() else stream.read()
            self.size = path.stat().st_size
            head = self._piped or stream.read(MAX_LINE_BYTES >> 4)
            head += b"" if self._piped else stream.readline(MAX_LINE_BYTES)
        self._start = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        self.first_lines = list(self._sample(head[self._start :] + b"\n"))
        if not "".join(self.first_lines).strip():
            raise DataError(f"{path}: is empty")

    @contextmanager
    def open(self, line: int) -> Iterator[BinaryIO]:
        """The bytes from one of the first lines on."""
        with reading(self.path), io.BytesIO(self._piped) if self._piped else _open(self.path) as stream:
            stream.read(self._start + sum(len(text.encode()) for text in self.first_lines[: line - 1]))
            yield stream

    def first_rows(self, delimiter: str) -> list[Row]:
        """The first rows that are not blank."""
        parsed, line = [], 1
        for last_line, cells in self._split(self.first_lines, delimiter):
            parsed.append((line, last_line, cells))
            line = last_line + 1
        texts = iter(
            clean_cells(pa.array([c for *_, cells in parsed for c in cells], pa.string())).to_pylist()
        )
        rows = []
        for line, last_line, raw in parsed:
            cells = [next(texts) for _ in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                is_comment = _is_comment(raw[0], 1 if len(cells) == 1 else 2)
                # A header may be commented out, as SNAP and numpy.savetxt write it.
                if is_comment and len(cells) > 1:
                    cells[0] = cells[0].lstrip("#% ")
                    cells = cells if cells[0] else cells[1:]
                rows.append(Row(line, last_line, cells, len(raw), is_comment))
        return rows

    def read(self, delimiter: str, line: int, names: Sequence[str]) -> Table:
        """The table that starts on `line`, without blank rows. Further columns must be empty."""
        widths = [row.width for row in self.first_rows(delimiter) if row.line >= line and not row.is_comment]
        width = max(len(names), usual(widths))
        body, quoted = self._body(line)
        labels = [*map(column_name, names), *[""] * (width - len(names))]
        with reading(self.path):
            if self._splits_on_runs(delimiter):
                table = self._read_spaced(body, line, labels)
            else:
                table = self._read_delimited(body, quoted, line, labels, delimiter, len(names))
        for column in range(len(names), width):
            if (row := first(~is_blank(table.columns[column]))) is not None:
                raise self._width_error(table.lines[row], column + 1, len(names))
        table = replace(table, names=labels[: len(names)], columns=table.columns[: len(names)])
        return table.without(table.blank_rows(range(len(names))))

    def _sample(self, head: bytes) -> Iterator[str]:
        filled = 0
        for line, match in enumerate(islice(_LINE.finditer(head), 10_000), 1):
            text = _checked_text(self.path, match[0], line).decode()
            if len(match[0]) > MAX_LINE_BYTES:
                raise self._length_error(line)
            if (
                max(len(text.split(maxsplit=MAX_COLUMNS)) - 1, *map(text.count, DELIMITERS[:-1]))
                >= MAX_COLUMNS
            ):
                raise DataError(f"{self.path}, line {line}: has over {MAX_COLUMNS} columns; save it as .npz")
            yield text
            filled += bool(text.strip()) and not re.match(COMMENT, text)
            if filled >= 100 or (filled >= 10 and match.end() > 1 << 18):
                return

    def _body(self, line: int) -> tuple[pa.Buffer, bool]:
        """The text from `line` on with the end mark after it, and whether it has a quote."""
        with self.open(line) as stream:
            content = _checked_text(self.path, stream.read(), line)
        ending = ("" if content.endswith(b"\n") else "\n") + f"{_END}\n"
        # Memory of Arrow's own, because its threads can outlive the interpreter.
        body = pa.allocate_buffer(len(content) + len(ending))
        writer = pa.FixedSizeBufferWriter(body)
        writer.write(content)
        writer.write(ending.encode())
        return body, b'"' in content

    def _splits_on_runs(self, delimiter: str) -> bool:
        return delimiter == SPACES and not any(
            '"' in t and not re.match(COMMENT, t) for t in self.first_lines
        )

    def _split(self, lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
        if self._splits_on_runs(delimiter):
            yield from enumerate(map(str.split, lines), 1)
            return
        reader = csv.reader(lines, delimiter=delimiter)
        # Under the wrong delimiter a long line is one cell, which the csv module refuses.
        with suppress(csv.Error):
            for cells in reader:
                yield reader.line_num, cells

    def _parse(self, body: pa.Buffer, line: int, width: int, **options: Any) -> list[pa.ChunkedArray]:
        names = list(map(str, range(width)))
        try:
            return pa.csv.read_csv(
                pa.BufferReader(body),
                # Only the serial reader numbers the rows that it rejects.
                pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=MAX_LINE_BYTES),
                pa.csv.ParseOptions(ignore_empty_lines=False, **options),
                pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            ).columns
        except pa.ArrowInvalid as error:
            if "straddl" not in str(error):
                raise
        # Arrow does not say which row was longer than its block.
        open_quote = None
        for number, match in enumerate(_LINE.finditer(memoryview(body)), line):
            if match.end() - match.start() > MAX_LINE_BYTES:
                raise self._length_error(number)
            if bytes(match[0]).count(b'"') % 2:
                open_quote = None if open_quote else (number, match.start())
            if open_quote and match.end() - open_quote[1] > MAX_LINE_BYTES:
                break
        raise self._quote_error(open_quote[0] if open_quote else line)

    def _read_spaced(self, body: pa.Buffer, line: int, names: list[str]) -> Table:
        texts = pc.ascii_trim_whitespace(
            self._parse(body, line, 1, delimiter="\x1f", quote_char=False)[0][:-1]
        )
        cells = pc.ascii_split_whitespace(texts)
        widths = np.asarray(pc.list_value_length(cells))
        table = Table(self.path, [""], [cells], np.arange(line, line + len(cells)), SPACES)
        odd = np.flatnonzero((widths != len(names)) | is_blank(texts))
        if (row := first(~matches(texts.take(odd), r"^([#%]\S*)?$|" + COMMENT))) is not None:
            raise self._width_error(line + odd[row], widths[odd[row]], len(names))
        table = table.without(odd)
        columns = [pc.list_element(table.columns[0], column) for column in range(len(names))]
        return replace(table, names=names, columns=columns)

    def _read_delimited(
        self, body: pa.Buffer, quoted: bool, line: int, names: list[str], delimiter: str, needed: int
    ) -> Table:
        width = len(names)
        rejected: list[int] = []
        mended: dict[int, list[str]] = {}
        faults: list[Any] = []
        closed = False

        def on_other_width(row: Any) -> str:
            nonlocal closed
            closed = row.text == _END
            cells = next(self._split([row.text], delimiter), (0, [row.text]))[1]
            if _END in row.text and not closed:
                faults.append(row)
            elif closed or not "".join(cells).strip() or _is_comment(cells[0], len(cells)):
                pass
            elif len(cells) >= needed and not "".join(cells[needed:]).strip():
                # Spreadsheets end some rows with more empty cells than others.
                mended[row.number - 1] = cells[:needed] + [""] * (width - needed)
            else:
                faults.append(row)
            rejected.append(row.number - 1)
            return "error" if faults else "skip"

        try:
            columns = self._parse(
                body,
                line,
                width,
                delimiter=delimiter,
                newlines_in_values=quoted,
                invalid_row_handler=on_other_width,
            )
        except pa.ArrowInvalid:
            if not faults:
                raise
            fault = faults[0]
            fault_line = _line_of_record(body, delimiter, fault.number) if quoted else fault.number
            if _END in fault.text:
                raise self._quote_error(line - 1 + fault_line) from None
            raise self._width_error(line - 1 + fault_line, fault.actual_columns, needed, fault.text) from None

        records = np.arange(len(columns[0]) + len(rejected))
        records = records[:-1] if closed and len(rejected) == 1 else np.delete(records, rejected)
        table = Table(self.path, names, columns, records, delimiter)
        if mended:
            columns = [
                pa.chunked_array([*column.chunks, pa.array(cells, pa.string())])
                for column, cells in zip(columns, zip(*mended.values(), strict=True), strict=True)
            ]
            records = np.concatenate([records, list(mended)])
            table = replace(table, columns=columns, lines=records).take(np.argsort(records))
        table = replace(table, lines=table.lines + (line + (_earlier_breaks(table) if quoted else 0)))
        if not closed and table.columns[0][-1].as_py() != _END:
            raise self._quote_error(table.lines[-1])
        return table if closed else table.without(np.array([len(table) - 1]))

    def _length_error(self, line: int) -> DataError:
        return DataError(f"{self.path}, line {line}: is longer than {MAX_LINE_BYTES >> 20} MiB")

    def _quote_error(self, line: int) -> DataError:
        return DataError(f"{self.path}, line {line}: a quote is never closed; the file may be truncated")

    def _width_error(self, line: int, found: int, expected: int, text: str = "") -> DataError:
        cause = "a value is missing, or the file is truncated"
        if found > expected:
            cause = "a column has no name, or a value with the delimiter in it needs quotes"
        cells = f"{found} cell{'s' * int(found != 1)}" + (f" ({shown(text)})" if text else "")
        return DataError(f"{self.path}, line {line}: has {cells} where {expected} are expected; {cause}")


def _is_comment(first_cell: str, width: int) -> bool:
    """Whether a row is a comment. With several cells, "#python" is an id and only "# python" a comment."""
    return bool(re.match(COMMENT if width > 1 else r"\s*[#%]", first_cell))


def _earlier_breaks(table: Table) -> np.ndarray:
    """How many line breaks the quoted cells above each row hold."""
    breaks = np.zeros(len(table), np.int64)
    for column in table.columns:
        if holds_any(column, b"\n"):
            breaks += np.asarray(pc.count_substring(column, "\n"))
    return np.cumsum(breaks) - breaks


def _line_of_record(body: pa.Buffer, delimiter: str, record: int) -> int:
    """The line on which a record starts, when quoted cells may hold line breaks. Both count from 1."""
    lines = (bytes(match[0]).decode() for match in _LINE.finditer(memoryview(body)))
    reader = csv.reader(lines, delimiter=delimiter)
    with suppress(csv.Error):
        for _ in range(record - 1):
            next(reader, None)
    return reader.line_num + 1
