"""Works out from an edge list's first rows its delimiter, its header if any, and the columns of its ends."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from fastfagcn.data.alignment import find_columns
from fastfagcn.data.delimited import DELIMITERS, DelimitedFile, Row, looks_tabular, usual_width
from fastfagcn.data.errors import DataError, some_of
from fastfagcn.data.ids import Nodes, look_up
from fastfagcn.data.options import ReadOptions
from fastfagcn.data.table import ID_NAME, column_name, name_key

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
    """Where the edges are. `line` is that of the first, and without a header `names` is empty.

    The first rows may leave a doubt that only the whole file can settle. With `may_start_with_header`, the
    row that was taken for the first edge may be a header. With `guessed_line`, the row on that line was taken
    for a header, but may be an edge.
    """

    delimiter: str
    line: int
    names: list[str]
    ends: Ends = Ends()
    may_start_with_header: bool = False
    guessed_line: int | None = None


def named_ends(names: Sequence[str], options: ReadOptions) -> Ends | None:
    """The columns whose names say that they hold sources and targets."""
    keys = list(map(name_key, names))
    sides = [_SOURCE, _TARGET]
    if options.ends and not options.ends[0].isdecimal():
        sides = [re.compile(re.escape(name_key(end))) for end in options.ends]
    sources, targets = ([k for k, key in enumerate(keys) if side.fullmatch(key)] for side in sides)
    if not sources or not targets:
        return None
    # Beside "source" and "target", "start" and "end" are times.
    return Ends(*(min(side, key=lambda k: keys[k] in ("start", "end")) for side in (sources, targets)))


def column_of(where: object, names: Sequence[str], name: str) -> int:
    """The column with this name or, for a number, at this place from 1."""
    is_place = name.isdecimal() and 0 < int(name) <= len(names)
    return int(name) - 1 if is_place else find_columns(where, names, [name])[0]


def choose_ends(where: object, names: Sequence[str], options: ReadOptions) -> Ends:
    """The named ends, or else the first two columns, if there is no header or no other could be an end."""
    if options.ends:
        source, target = (column_of(where, names, end) for end in options.ends)
        if source == target:
            raise DataError(f"{where}: --ends names column {source + 1} twice")
        return Ends(source, target)
    if not any(names):
        return Ends()
    keys = {k: name_key(name) for k, name in enumerate(names) if column_name(name) and name != options.weight}
    if ends := named_ends(names, options):
        others = [key for k, key in keys.items() if k not in ends and key not in ("start", "end")]
        has_rival = any(_SOURCE.fullmatch(key) or _TARGET.fullmatch(key) for key in others)
        # After two columns that could be the ends, "start" and "from" may be times.
        earlier = [key for k, key in keys.items() if k < min(ends) and key not in _NOT_AN_END]
        may_be_times = len(earlier) > 1 and keys.get(ends.source) in ("start", "from")
        if not (options.asks and (has_rival or may_be_times)):
            return ends
    columns = [column for column, key in keys.items() if len(keys) == 2 or key not in _NOT_AN_END]
    if len(columns) > 1 and (columns == list(keys)[:2] or not options.asks):
        return Ends(*columns[:2])
    raise DataError(
        f"{where}: an edge list needs one column 'source' and one 'target', or name the two with --ends A,B; "
        f"it has {some_of(names)}"
    )


def find_layout(file: DelimitedFile, nodes: Nodes | None, options: ReadOptions) -> Layout:
    """A node table's ids tell edges from titles and headers."""
    samples = {delimiter: file.first_rows(delimiter) for delimiter in DELIMITERS}
    known: set[str] = set()
    if nodes is not None:
        cells = pa.array({cell for rows in samples.values() for row in rows for cell in row.cells})
        known = set(cells.filter(look_up(cells.cast(pa.string()), nodes.ids) >= 0).to_pylist())
    has_nodes = nodes is not None and not nodes.is_partial
    candidates = [_Sample(delimiter, rows, known, has_nodes, options) for delimiter, rows in samples.items()]
    best = max(candidates, key=_Sample.plausibility)
    if layout := best.layout_by_names() or best.layout_by_content(str(file.path)):
        return layout._replace(ends=choose_ends(file.path, layout.names, options))
    raise DataError(f"{file.path}: has no edges; each line needs a source and a target")


class _Sample:
    """The first rows as one delimiter splits them."""

    def __init__(
        self, delimiter: str, rows: list[Row], known: set[str], has_nodes: bool, options: ReadOptions
    ) -> None:
        self.delimiter, self.rows, self.known, self.has_nodes = delimiter, rows, known, has_nodes
        self.options = options
        # Where the ends are, unless a header says otherwise.
        self.ends = [int(end) - 1 for end in options.ends or () if end.isdecimal() and int(end)] or [0, 1]
        self.body = [row for row in rows if not row.is_comment]
        self.width = usual_width([len(row.cells) for row in self.body])
        self.padded_width = usual_width([row.width for row in self.body])
        places = [end.isdecimal() for end in options.ends or [""]]
        self.is_ragged = all(places) and len({len(row.cells) for row in self.body[1:]}) > 1
        self.shapes = Counter(shape for row in self.body for shape in set(map(_shape, row.cells)))

    def is_id(self, cell: str) -> bool:
        return cell in self.known or _shape(cell) in _NUMBER_SHAPES

    def resembles_id(self, cell: str) -> bool:
        """Whether it is an id or has the look of one in another row, as "user17" has of "user4"."""
        recurs = self.shapes[_shape(cell)] > 1
        return self.is_id(cell) or (recurs and ("0" in _shape(cell) or not self.has_nodes))

    def likely_ids(self, row: Row) -> list[str]:
        return [cell for end in self.ends if (cell := _cell(row, end)) and self.resembles_id(cell)]

    def is_surely_edge(self, row: Row) -> bool:
        """Both ends resemble ids, or one without digits does. "Year,2024" may be a title."""
        if row.is_comment or len(row.cells) < 2:
            return False
        likely = self.likely_ids(row)
        return len(likely) == 2 or any("0" not in _shape(cell) for cell in likely)

    def doubt_about(self, rows: list[Row]) -> str | None:
        """Why, without a header, the first two columns may not be the ends."""
        # A matrix may have names above or beside it, be longer than this sample, or be a (2, E) edge_index.
        is_square = abs(len(rows) - self.width) <= (self.width > 3) or self.width > max(len(rows), 3)
        entries = {cell for row in rows[1:] for cell in row.cells[1:]}
        are_entries = all(map(self.is_id, entries)) if self.width > 3 else entries <= {"0", "1", "0.0", "1.0"}
        if min(self.width, len(rows) + 1) > 2 and is_square and are_entries:
            return "looks like a matrix; save one edge on each line, or if it has that, add --ends 1,2"
        # R saves a table with its row numbers in front.
        counts, thirds = ([_cell(row, column) for row in rows] for column in (0, 2))
        counts_up = any(counts == list(map(str, range(start, start + len(rows)))) for start in (0, 1))
        are_ids = all(cell in self.known if self.has_nodes else cell.isdigit() for cell in thirds)
        if len(rows) >= _MIN_NUMBERED_ROWS and counts_up and are_ids and len(set(thirds)) > 1:
            return "the first column may be row numbers or sources; say which with --ends 2,3 or --ends 1,2"
        return None

    def plausibility(self) -> tuple[int, bool, bool]:
        """The right delimiter yields the most pairs of ids; failing that, a table or a header."""
        layout = self.layout_by_names()
        ends = layout.ends if layout else self.ends
        edges = sum(all(self.is_id(_cell(row, end)) for end in ends) for row in self.body)
        return edges, looks_tabular(self.rows), layout is not None

    def layout_by_names(self) -> Layout | None:
        """The layout, if a row above the edges names a source and a target."""
        for row in self.rows:
            ends = named_ends(row.cells, self.options) if len(row.cells) > 1 else None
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
            is_edge = not is_indexed and bool(self.likely_ids(row))
            # A title has another number of cells than an edge. If edges may differ in that too, only a row
            # that is too short to hold both ends counts as a title.
            is_title = len(row.cells) <= max(self.ends) or (
                len(row.cells) != self.width and not self.is_ragged
            )
            is_header = named_ends(row.cells, self.options) is not None
            if is_title and not is_edge and not is_header and (below or len(row.cells) < 2):
                continue
            ends_below = [_cell(other, end) for other in below for end in self.ends]
            is_sure = is_header or is_indexed or all(ID_NAME.search(_cell(row, end)) for end in self.ends)
            if not is_edge and (is_sure or self.has_nodes or (below and all(map(self.is_id, ends_below)))):
                guessed_line = None if is_sure else row.line
                return Layout(self.delimiter, row.last_line + 1, row.cells, guessed_line=guessed_line)
            if self.options.asks and not self.options.ends and (doubt := self.doubt_about([row, *below])):
                raise DataError(f"{where}, line {row.line}: {doubt}")
            names = [""] * max(self.width, 2)
            return Layout(self.delimiter, row.line, names, may_start_with_header=not is_edge)
        return None


def _cell(row: Row, column: int) -> str:
    return row.cells[column] if column < len(row.cells) else ""


def _shape(cell: str) -> str:
    """The cell with each run of digits as one 0."""
    return re.sub(r"\d+", "0", cell)
