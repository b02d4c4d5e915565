"""The options that say how to read tables."""

import argparse
import csv
from typing import Any


def _names(text: str) -> list[str]:
    """Names between commas; one that holds a comma is quoted, as in CSV."""
    return next(csv.reader([text], skipinitialspace=True))


_COLUMN: dict[str, Any] = {"metavar": "COLUMN"}
_COLUMNS: dict[str, Any] = {"metavar": "A,B", "type": _names, "action": "extend"}
# One for each field of `TableOptions`, which is not imported so that help needs no NumPy.
_OPTIONS = {
    "nodes": ({"metavar": "FILE"}, "the edge list's table of id, label, split and features"),
    "label": (_COLUMN, "the column of classes, by name or place (default: label)"),
    "id": (_COLUMN, "the node table's ids: a name, a place from 1, row-from-0 or row-from-1 (default: id)"),
    "ends": (_COLUMNS, "the edge list's columns of sources and targets (default: source,target)"),
    "weight": (_COLUMN, "the edge list's column of weights, or none for any source (default: weight)"),
    "features": (_COLUMNS, "use only these columns as features (default: all others)"),
    "ignore": (_COLUMNS, "leave out these columns of the node table"),
    "categorical": (_COLUMNS, "read these columns, or the label, as categories whatever they hold"),
    "unlabelled": (_COLUMNS, "the only cells, beside empty ones, that mean no label"),
    "partial": ({"action": "store_true"}, "the node table lacks some nodes; their features are missing"),
}


def add_table_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading tables")
    for name, (how, text) in _OPTIONS.items():
        group.add_argument(f"--{name}", help=text, **how)
