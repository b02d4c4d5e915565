"""Works out from an edge list's first rows its delimiter, its header if any, and the columns of its ends."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from fastfagcn.data.delimited import DELIMITERS, DelimitedFile, Row, looks_tabular, usual
from fastfagcn.data.errors import DataError, some_of
from fastfagcn.data.ids import plain_spelling
from fastfagcn.data.table import column_name, name_key

_SUFFIX = "(node)?(n?id|name|index)?"
_SOURCE = re.compile(f"(source|src|from|start|origin){_SUFFIX}")
_TARGET = re.compile(f"(target|tgt|dst|dest|destination|to|end){_SUFFIX}")
_NOT_AN_END = {"edge", "edgeid", "eid", "id", "index", "label", "date", "time", "timestamp", "type", "weight"}
# Fewer sources than this often count up by chance.
_TELLING_ROWS = 5


class Layout(NamedTuple):
    """`line` is that of the first edge. `certain` is false if that edge may be a header after all."""

    delimiter: str
    line: int
    names: list[str]
    ends: tuple[int, int]
    has_header: bool
    certain: bool = True


def named_ends(names: Sequence[str]) -> tuple[int, int] | None:
    """The columns whose names say that they hold sources and targets."""
    keys = list(map(name_key, names))
    sources, targets = (
        [k for k, key in enumerate(keys) if side.fullmatch(key)] for side in (_SOURCE, _TARGET)
    )
    if not sources or not targets:
        return None
    # Beside "source" and "target", "start" and "end" are times.
    source, target = (min(side, key=lambda k: keys[k] in ("start", "end")) for side in (sources, targets))
    return source, target


def header_ends(where: str, names: Sequence[str]) -> tuple[int, int]:
    """The named ends, or else the first two columns after a row index."""
    if ends := named_ends(names):
        return ends
    columns = [column for column, name in enumerate(names) if column_name(name)]
    if len(columns) < 2 or (len(columns) > 2 and any(name_key(names[k]) in _NOT_AN_END for k in columns[:2])):
        raise DataError(f"{where}: an edge list needs columns 'source' and 'target'; it has {some_of(names)}")
    return columns[0], columns[1]


def find_layout(file: DelimitedFile, ids: pa.Array | None) -> Layout:
    """`ids` are the node table's, if there is one: they tell edges from titles and headers."""
    samples = {delimiter: file.first_rows(delimiter) for delimiter in DELIMITERS}
    known: set[str] = set()
    if ids is not None:
        cells = pa.array(
            {cell for rows in samples.values() for row in rows for cell in row.cells}, pa.string()
        )
        ids = plain_spelling(ids) if pc.string_is_ascii(cells).false_count else ids
        spellings = plain_spelling(cells)
        found = ids.filter(pc.is_in(ids, value_set=spellings))
        known = set(cells.filter(pc.is_in(spellings, value_set=found)).to_pylist())
    readings = [_Reading(delimiter, rows, known, ids is not None) for delimiter, rows in samples.items()]
    reading = max(readings, key=_Reading.merit)
    if layout := reading.named_layout() or reading.unnamed_layout(str(file.path)):
        return layout
    raise DataError(f"{file.path}: has no edges; each line needs a source and a target")


class _Reading:
    """The first rows as one delimiter splits them."""

    def __init__(self, delimiter: str, rows: list[Row], known: set[str], has_nodes: bool) -> None:
        self.delimiter, self.rows, self.known, self.has_nodes = delimiter, rows, known, has_nodes
        self.body = [row for row in rows if not row.is_comment]
        self.width = usual([len(row.cells) for row in self.body])
        self.padded_width = usual([row.width for row in self.body])
        self.shapes = Counter(shape for row in self.body for shape in set(map(_shape, row.cells)))

    def is_id(self, cell: str) -> bool:
        return cell in self.known or _shape(cell) in ("0", "-0", "0.0", "0.0e+0")

    def resembles_id(self, cell: str) -> bool:
        """Whether it is an id or has the look of one in another row, as "user17" has of "user4"."""
        recurs = self.shapes[_shape(cell)] > 1
        return self.is_id(cell) or (recurs and ("0" in _shape(cell) or not self.has_nodes))

    def is_surely_edge(self, row: Row) -> bool:
        """One number does not make an edge of a title such as "Year,2024"; one word that is an id does."""
        if row.is_comment or len(row.cells) < 2:
            return False
        likely = [cell for cell in row.cells[:2] if cell and self.resembles_id(cell)]
        return len(likely) == 2 or any("0" not in _shape(cell) for cell in likely)

    def may_be_numbered(self, rows: list[Row]) -> bool:
        """Whether the first column counts the rows and the third could be the targets, as R saves a table."""
        counts, thirds = ([_cell(row, column) for row in rows] for column in (0, 2))
        return (
            len(rows) >= _TELLING_ROWS
            and any(counts == list(map(str, range(start, start + len(rows)))) for start in (0, 1))
            and len(set(thirds)) > 1
            and all(cell in self.known if self.has_nodes else cell.isdigit() for cell in thirds)
        )

    def merit(self) -> tuple[int, bool, bool]:
        layout = self.named_layout()
        ends = layout.ends if layout else (0, 1)
        edges = sum(all(self.is_id(_cell(row, end)) for end in ends) for row in self.body)
        return edges, looks_tabular(self.rows), layout is not None

    def named_layout(self) -> Layout | None:
        for row in self.rows:
            ends = named_ends(row.cells) if len(row.cells) > 1 else None
            fits = len(row.cells) == self.width or not row.is_comment
            if ends and (not self.body or (fits and len(row.cells) <= self.padded_width)):
                return Layout(self.delimiter, row.last_line + 1, row.cells, ends, True)
            if self.is_surely_edge(row):
                break
        return None

    def unnamed_layout(self, where: str) -> Layout | None:
        for place, row in enumerate(self.body):
            below = self.body[place + 1 :]
            is_indexed = (
                len(row.cells) > 2 and not column_name(row.cells[0]) and all(r.cells[0] for r in below)
            )
            is_edge = not is_indexed and any(map(self.resembles_id, filter(None, row.cells[:2])))
            is_title = len(row.cells) < 2 or len(row.cells) != self.width
            if is_title and not is_edge and not named_ends(row.cells) and (below or len(row.cells) < 2):
                continue
            numbered = bool(below) and all(self.is_id(_cell(other, end)) for other in below for end in (0, 1))
            if is_edge or not (is_indexed or numbered or self.has_nodes or named_ends(row.cells)):
                if self.may_be_numbered([row, *below]):
                    raise DataError(
                        f"{where}, line {row.line}: the first column may be row numbers or sources; "
                        "save the file without row numbers, or with a header that names every column"
                    )
                names = [""] * max(self.width, 2)
                return Layout(self.delimiter, row.line, names, (0, 1), False, is_edge)
            return Layout(self.delimiter, row.last_line + 1, row.cells, header_ends(where, row.cells), True)
        return None


def _cell(row: Row, column: int) -> str:
    return row.cells[column] if column < len(row.cells) else ""


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)
