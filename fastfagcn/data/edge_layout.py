"""Works out from an edge list's first rows its delimiter, its header if any, and the columns of its ends."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from fastfagcn.data.delimited import DELIMITERS, DelimitedFile, Row, looks_tabular, usual_width
from fastfagcn.data.errors import DataError, some_of
from fastfagcn.data.ids import look_up
from fastfagcn.data.table import column_name, name_key

_SUFFIX = "(node)?(n?id|name|index)?"
_SOURCE = re.compile(f"(source|src|from|start|origin){_SUFFIX}")
_TARGET = re.compile(f"(target|tgt|dst|dest|destination|to|end){_SUFFIX}")
_NOT_AN_END = {"edge", "edgeid", "eid", "id", "index", "label", "date", "time", "timestamp", "type", "weight"}
# In fewer rows than this, the sources often count up by chance.
_MIN_NUMBERED_ROWS = 5
_NUMBER_SHAPES = ("0", "-0", "0.0", "0.0e+0")


class Ends(NamedTuple):
    """The columns that hold an edge's two ids."""

    source: int = 0
    target: int = 1


class Layout(NamedTuple):
    """`line` is that of the first edge. Without a header, the `names` are empty."""

    delimiter: str
    line: int
    names: list[str]
    ends: Ends
    may_start_with_header: bool = False


def named_ends(names: Sequence[str]) -> Ends | None:
    """The columns whose names say that they hold sources and targets."""
    keys = list(map(name_key, names))
    sources, targets = (
        [k for k, key in enumerate(keys) if side.fullmatch(key)] for side in (_SOURCE, _TARGET)
    )
    if not sources or not targets:
        return None
    # Beside "source" and "target", "start" and "end" are times.
    return Ends(*(min(side, key=lambda k: keys[k] in ("start", "end")) for side in (sources, targets)))


def header_ends(where: str, names: Sequence[str]) -> Ends:
    """The named ends, or else the first two columns after a row index."""
    if ends := named_ends(names):
        return ends
    columns = [column for column, name in enumerate(names) if column_name(name)]
    if len(columns) < 2 or (len(columns) > 2 and any(name_key(names[k]) in _NOT_AN_END for k in columns[:2])):
        raise DataError(f"{where}: an edge list needs columns 'source' and 'target'; it has {some_of(names)}")
    return Ends(*columns[:2])


def find_layout(file: DelimitedFile, ids: pa.Array | None) -> Layout:
    """`ids` are the node table's, if there is one: they tell edges from titles and headers."""
    samples = {delimiter: file.first_rows(delimiter) for delimiter in DELIMITERS}
    known: set[str] = set()
    if ids is not None:
        cells = pa.array({cell for rows in samples.values() for row in rows for cell in row.cells})
        known = set(cells.filter(look_up(cells.cast(pa.string()), ids) >= 0).to_pylist())
    candidates = [_Sample(delimiter, rows, known, ids is not None) for delimiter, rows in samples.items()]
    best = max(candidates, key=_Sample.plausibility)
    if layout := best.layout_by_names() or best.layout_by_content(str(file.path)):
        return layout
    raise DataError(f"{file.path}: has no edges; each line needs a source and a target")


class _Sample:
    """The first rows as one delimiter splits them."""

    def __init__(self, delimiter: str, rows: list[Row], known: set[str], has_nodes: bool) -> None:
        self.delimiter, self.rows, self.known, self.has_nodes = delimiter, rows, known, has_nodes
        self.body = [row for row in rows if not row.is_comment]
        self.width = usual_width([len(row.cells) for row in self.body])
        self.padded_width = usual_width([row.width for row in self.body])
        self.shapes = Counter(shape for row in self.body for shape in set(map(_shape, row.cells)))

    def is_id(self, cell: str) -> bool:
        return cell in self.known or _shape(cell) in _NUMBER_SHAPES

    def resembles_id(self, cell: str) -> bool:
        """Whether it is an id or has the look of one in another row, as "user17" has of "user4"."""
        recurs = self.shapes[_shape(cell)] > 1
        return self.is_id(cell) or (recurs and ("0" in _shape(cell) or not self.has_nodes))

    def is_surely_edge(self, row: Row) -> bool:
        """Both ends resemble ids, or one without digits does. "Year,2024" may be a title."""
        if row.is_comment or len(row.cells) < 2:
            return False
        likely = [cell for cell in row.cells[:2] if cell and self.resembles_id(cell)]
        return len(likely) == 2 or any("0" not in _shape(cell) for cell in likely)

    def may_be_numbered(self, rows: list[Row]) -> bool:
        """Whether the first column counts the rows and the third could be the targets, as R saves a table."""
        counts, thirds = ([_cell(row, column) for row in rows] for column in (0, 2))
        return (
            len(rows) >= _MIN_NUMBERED_ROWS
            and any(counts == list(map(str, range(start, start + len(rows)))) for start in (0, 1))
            and len(set(thirds)) > 1
            and all(cell in self.known if self.has_nodes else cell.isdigit() for cell in thirds)
        )

    def plausibility(self) -> tuple[int, bool, bool]:
        """The right delimiter yields the most pairs of ids; failing that, a table or a header."""
        layout = self.layout_by_names()
        ends = layout.ends if layout else Ends()
        edges = sum(all(self.is_id(_cell(row, end)) for end in ends) for row in self.body)
        return edges, looks_tabular(self.rows), layout is not None

    def layout_by_names(self) -> Layout | None:
        """The layout, if a row above the edges names a source and a target."""
        for row in self.rows:
            ends = named_ends(row.cells) if len(row.cells) > 1 else None
            fits = len(row.cells) == self.width or not row.is_comment
            if ends and (not self.body or (fits and len(row.cells) <= self.padded_width)):
                return Layout(self.delimiter, row.last_line + 1, row.cells, ends)
            if self.is_surely_edge(row):
                break
        return None

    def layout_by_content(self, where: str) -> Layout | None:
        """Pass over the titles, and judge whether the next row is an edge or a header."""
        for place, row in enumerate(self.body):
            below = self.body[place + 1 :]
            is_indexed = (
                len(row.cells) > 2 and not column_name(row.cells[0]) and all(r.cells[0] for r in below)
            )
            is_edge = not is_indexed and any(map(self.resembles_id, filter(None, row.cells[:2])))
            is_title = len(row.cells) < 2 or len(row.cells) != self.width
            if is_title and not is_edge and not named_ends(row.cells) and (below or len(row.cells) < 2):
                continue
            ids_below = bool(below) and all(
                self.is_id(_cell(other, end)) for other in below for end in (0, 1)
            )
            if is_edge or not (is_indexed or ids_below or self.has_nodes or named_ends(row.cells)):
                if self.may_be_numbered([row, *below]):
                    raise DataError(
                        f"{where}, line {row.line}: the first column may be row numbers or sources; "
                        "save the file without row numbers, or with a header that names every column"
                    )
                names = [""] * max(self.width, 2)
                return Layout(self.delimiter, row.line, names, Ends(), may_start_with_header=not is_edge)
            return Layout(self.delimiter, row.last_line + 1, row.cells, header_ends(where, row.cells))
        return None


def _cell(row: Row, column: int) -> str:
    return row.cells[column] if column < len(row.cells) else ""


def _shape(cell: str) -> str:
    """The cell with each run of digits as one 0."""
    return re.sub(r"\d+", "0", cell)
