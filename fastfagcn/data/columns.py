"""Reads the cells of a node table's feature columns, and leaves out those that describe no node."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from fastfagcn.data.alignment import find_columns
from fastfagcn.data.dataset import Column, Dataset
from fastfagcn.data.encoder import MAX_CATEGORIES, Categories, Cells, Encoder
from fastfagcn.data.errors import some_of
from fastfagcn.data.ids import plain_spelling
from fastfagcn.data.numeric import DATE, read_numbers, read_vectors
from fastfagcn.data.options import ReadOptions
from fastfagcn.data.table import ID_NAME, Table, encode, is_missing

# Fewer values than this may count up, or be nearly all different, by chance.
_MANY = 20


def add_features(graph: Dataset, table: Table, features: list[int], options: ReadOptions) -> None:
    """Encode the columns `features` with the encoder of the `options`, or else with one fitted to them."""
    names, encoder = table.names, options.encoder
    asked = [name for name in options.categorical or () if name != (options.label or "label")]
    coded = set(find_columns(table.path, names, asked))
    # Columns that are listed as the features are taken as they are.
    doubted = set(features) - coded if options.features is None else set()
    coded |= {place for place in doubted if ID_NAME.search(names[place])}
    advice = "correct it" + ", or name the column in --categorical or --ignore" * (encoder is None)
    numbers = read_numbers(table, [k for k in features if k not in coded], advice, may_be_text=True)
    used, notes = {}, defaultdict[str, list[str]](list)
    for place in features:
        cells = numbers[place] if place in numbers else _read_categories(table, place)
        if place in doubted and (reason := _why_unfit(cells)):
            graph.columns.append(Column(names[place], []))
            notes[f"left out ({reason})"].append(names[place])
        else:
            used[names[place]] = cells
            notes[_kind(cells)].append(names[place])
    graph.notes += [f"{kind}: {some_of(listed)}" for kind, listed in notes.items()]
    if used:
        encoder = encoder if encoder and encoder.used else Encoder.fit(used)
        graph.x, graph.feature_names = encoder.transform(used, table.path), encoder.feature_names
        graph.columns[:0] = encoder.used


def _read_categories(table: Table, column: int) -> Categories:
    codes, texts = encode(table.text(column))
    texts = pc.if_else(is_missing(texts), "", plain_spelling(texts))
    # "Pro" and "pro" are one category, but grades such as "A" and "a" may be two.
    merged = pc.if_else(pc.greater(pc.utf8_length(texts), 1), pc.utf8_lower(texts), texts).dictionary_encode()
    return Categories(np.asarray(merged.indices)[codes], merged.dictionary.to_pylist())


def _why_unfit(cells: Cells) -> str | None:
    """The reason to leave a column out, if there is one."""
    if isinstance(cells, np.ndarray):
        span = float(cells.max()) - float(cells.min()) + 1
        if _MANY <= len(cells) == span == len(np.unique(np.rint(cells))):
            return "numbers the rows"
        return "empty" if np.isnan(cells).all() else None
    names = list(filter(None, cells.names))
    filled = int(np.array(list(map(bool, cells.names)))[cells.codes].sum())
    if all(re.match(DATE, name, re.ASCII) for name in names[:MAX_CATEGORIES]):
        return "dates" if filled else "empty"
    return "ids or free text" if len(names) == filled or len(names) > max(_MANY, filled // 2) else None


def _kind(cells: Cells) -> str:
    if isinstance(cells, np.ndarray):
        return "numbers with gaps, which get the mean" if np.isnan(cells).any() else "numbers"
    is_cut = len(cells.names) > MAX_CATEGORIES
    return "categories" + f", of which the {MAX_CATEGORIES} most frequent" * is_cut


def choose_features(table: Table, columns: list[int], options: ReadOptions) -> tuple[Table, list[int]]:
    """The wanted ones among `columns`. Vectors give a column for each position, such as "v[0]"."""
    wanted, coded = options.features, set(map(str.casefold, options.categorical or ()))
    names, values, spread = list(table.names), list(table.columns), []
    stems = {re.sub(r"\[\d+\]$", "", name).casefold() for name in wanted or ()}
    for column in columns:
        key = names[column].casefold()
        may_spread = key not in coded and (wanted is None or key in stems)
        if not (parts := read_vectors(table, column) if may_spread else []):
            spread.append(column)
            continue
        positions = [f"{names[column]}[{position}]" for position in range(len(parts))]
        if wanted is not None and names[column] in wanted:
            wanted = [*(name for name in wanted if name != names[column]), *positions]
        spread += range(len(names), len(names) + len(parts))
        names += positions
        values += parts
    if wanted is not None:
        spread = [spread[k] for k in find_columns(table.path, [names[k] for k in spread], wanted)]
    return replace(table, names=names, columns=values), spread
