"""Turns the ids in an edge list into nodes, and stops if they do not fit the node table or each other.

Some ids are plainly at fault, and are named with their line. The edges as a whole may only raise a doubt.
Its message names the option that settles it: `--ends` vouches for the columns, and `--partial` for the table.
"""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastfagcn.data.edge_layout import Ends, named_ends
from fastfagcn.data.errors import DataError, shown
from fastfagcn.data.ids import Nodes, as_integers, look_up, near_misses, nodes_from_edges
from fastfagcn.data.options import ReadOptions
from fastfagcn.data.table import ID_NAME, TOTALS, Table, is_blank, is_missing, matches, name_key

# A spreadsheet keeps six digits of a long number, and a 64-bit float about sixteen.
_ROUNDED = r"^(\d(\.\d{1,5})?[eE]\+1[1-5]|\d(\.\d+)?[eE]\+(1[6-9]|[2-9]\d)|\d{17,}\.0)$"
# What is left of an id such as "(0, 1)" when the delimiter is also inside it.
_CUT = r"[(\[][^)\]]*$"
# Kinds of thing, as opposed to the parts that one kind can play, such as "payer" and "payee".
_THINGS = ("user", "customer", "author", "student", "product", "item", "movie", "book", "paper", "course")
_SAMPLE_ROWS = 100_000


class EdgeIds(NamedTuple):
    """The ends of the edges in `table`: the distinct ids, `texts`, and `(2, E)` places among them."""

    table: Table
    ends: Ends
    codes: np.ndarray
    texts: pa.Array

    def refuse(self, is_faulty: np.ndarray, problem: str) -> None:
        """Name the first cell that holds a faulty id. The id takes the place of {} in `problem`."""
        if is_faulty.any():
            row, end = np.unravel_index(is_faulty[self.codes.T].argmax(), self.codes.T.shape)
            text = shown(self.texts[self.codes[end, row]])
            raise self.table.error(int(row), self.ends[end], problem.replace("{}", text, 1))


def fit_nodes(edges: EdgeIds, nodes: Nodes | None, options: ReadOptions) -> tuple[np.ndarray, pa.Array]:
    """The node of each distinct id, and each node's id: those of the table, and then any others."""
    table, ends, codes, texts = edges
    numbers = np.full(len(texts), -1) if nodes is None else look_up(texts, nodes.ids)
    is_new, asks = numbers < 0, len(table) and options.asks
    if is_new.any():
        last = codes[0, -1]
        if is_new[last] and TOTALS.fullmatch(texts[last].as_py()) and np.count_nonzero(codes == last) == 1:
            raise table.error(len(table) - 1, ends.source, "is a row of totals; remove it (or move it up)")
        edges.refuse(is_blank(texts), "the id is missing; the file may be truncated")
    if asks and is_new.any():
        if is_new[codes[0, 0]] and re.search(_CUT, texts[codes[0, 0]].as_py()):
            edges.refuse(matches(texts, _CUT), "{} is part of an id; put a tab between the two ids")
        edges.refuse(is_new & matches(texts, _ROUNDED), "the id {} has been rounded; export the ids as text")
    if asks and not options.ends and not named_ends(table.names, options):
        (_ask_if_one_kind if any(table.names) else _ask_for_a_better_column)(edges)
    if nodes is None:
        return nodes_from_edges(texts)
    if asks and not options.partial and (doubt := _doubt_about_table(texts, numbers, nodes)):
        raise DataError(f"{table.path}: {doubt}; if both files are right as they are, add --partial")
    if not is_new.any():
        return numbers, nodes.ids
    unlisted, similar = f"the id {{}} is not in {nodes.path}", near_misses(texts, nodes.ids)
    for near in np.flatnonzero(is_new & np.asarray(similar.is_valid()))[:1]:
        remark = f", which has {shown(similar[near])}; ids are compared as text"
        edges.refuse(np.arange(len(texts)) == near, unlisted + remark)
    if not nodes.is_partial or is_new.all():
        remark = "; name its ids with --id" + ", or add --partial if it lacks nodes" * (not nodes.is_partial)
        edges.refuse(is_new, unlisted + remark)
    # All edges that lack an end would otherwise meet in one new node.
    is_gap = is_new & (is_missing(texts) | is_missing(texts, ["na"]))
    edges.refuse(is_gap, f"{{}} is no id; remove the row, or list it in {nodes.path}")
    added, new_ids = nodes_from_edges(texts.filter(is_new))
    numbers[is_new] = added + len(nodes.ids)
    return numbers, pa.concat_arrays([nodes.ids, new_ids.cast(nodes.ids.type)])


def _ask_for_a_better_column(edges: EdgeIds) -> None:
    """In a list of triples, the second column names a few relations and the third the nodes."""
    for place, column in enumerate(edges.table.columns[2:], 3):
        cells = column[:: len(column) // _SAMPLE_ROWS + 1].unique()
        known = pc.sum(pc.is_in(cells, edges.texts)).as_py()
        if 3 * known > len(cells) and known > 2 * np.count_nonzero(np.bincount(edges.codes[1])):
            advice = f"say which holds the targets, with --ends 1,{place} or --ends 1,2"
            raise DataError(f"{edges.table.path}: column {place} names more nodes than column 2; {advice}")


def _ask_if_one_kind(edges: EdgeIds) -> None:
    """Users and products that are each numbered from 0 would be merged."""
    names = [edges.table.names[end] for end in edges.ends]
    kinds = {re.sub(r"\d|ids?\d*$", "", name_key(name)) for name in names}
    things = len(kinds.intersection(_THINGS))
    if len(kinds) == 1 or not (things or all(map(ID_NAME.search, names))):
        return
    sources, targets = (np.bincount(end, minlength=len(edges.texts)) > 0 for end in edges.codes)
    ranges_differ = False
    if (numbers := as_integers(edges.texts)) is not None and min(sources.sum(), targets.sum()) >= 20:
        shorter, longer = sorted(numbers[side].max() - numbers.min() for side in (sources, targets))
        ranges_differ = shorter < 0.8 * longer
    edges.refuse(
        sources & targets & (things == 2 or ranges_differ),
        f"is {{}} the same node in {shown(names[0])} and in {shown(names[1])}? If so, give --ends "
        f"{shown(','.join(names))}; if not, put a letter before the ids of one kind, in every file",
    )


def _doubt_about_table(texts: pa.Array, numbers: np.ndarray, nodes: Nodes) -> str | None:
    """Why the table may be about other nodes than the edges. `numbers` are the rows of their ids, or -1."""
    listed = np.count_nonzero(numbers >= 0)
    used: Any = as_integers(texts) if listed < len(texts) else None
    ids: Any = None if used is None else as_integers(nodes.ids)
    # One side counts from 0 and the other from 1, and shifted by one, every id would be in the table.
    is_shifted = ids is not None and {used.min(), ids.min()} == {0, 1}
    if is_shifted and np.ptp(used) <= np.ptp(ids) == len(ids) - 1:
        return (
            f"its ids run from {used.min()} to {used.max()}, and those of {nodes.path} from {ids.min()} to "
            f"{ids.max()}; number both alike, or give --id row-from-{used.min()} if its rows are in order"
        )
    if 0 < 10 * listed < min(len(texts), len(nodes.ids)):
        return f"only {listed:,} of its {len(texts):,} ids are in {nodes.path}; name the ids with --id"
    if nodes.doubtful_row is not None and listed and nodes.doubtful_row not in numbers:
        node = shown(nodes.ids[nodes.doubtful_row])
        return (
            f"no edge names {node}, so a title, header, units or totals in {nodes.path} may pass for a node"
        )
    return None
