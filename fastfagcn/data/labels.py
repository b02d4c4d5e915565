"""Reads the label and split columns of a node table."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable

import numpy as np

from fastfagcn.data.dataset import UNLABELLED, Dataset, Split
from fastfagcn.data.errors import DataError, shown, some_of
from fastfagcn.data.numeric import NUMBER_LIKE
from fastfagcn.data.options import ReadOptions
from fastfagcn.data.table import MISSING, MISSING_NUMBER, Table, encode, first

PARTS = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("val", "valid", "validation", "dev"), 1),
    **dict.fromkeys(("test", "testing"), 2),
    **dict.fromkeys((*MISSING, "na", "none"), -1),
}
_UNKNOWN_PART = -2
# Words that may mean "no label" even in Parquet, which has nulls for that.
_NO_CLASS = ("unknown", "missing", "unlabelled", "unlabeled")
_Error = Callable[[str, str], DataError]
_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?", re.ASCII)
# More whole numbers than this are classes only if they count up from 0 or 1.
_MAX_NUMBERED_CLASSES = 20


def add_labels(graph: Dataset, table: Table, column: int, options: ReadOptions) -> None:
    """Give `graph` each row's class, or -1, and the classes' names in numeric or else alphabetical order."""
    if table.is_list(column):
        raise table.error(0, column, "holds a list, but a node can have only one label")
    codes, cells = encode(table.text(column))
    names = list(map(_spelling, cells.to_pylist()))

    def error(name: str, problem: str) -> DataError:
        return table.error(int((codes == names.index(name)).argmax()), column, problem)

    # The classes of a trained model were judged in training.
    is_judged = options.encoder is None
    if options.unlabelled is None:
        classes = _without_markers(set(names), bool(table.delimiter), is_judged, error)
    else:
        classes = set(names) - {"", *map(_spelling, options.unlabelled)}
    if markers := sorted(set(names) - classes - {""}):
        count = np.count_nonzero(np.array([name in markers for name in names])[codes])
        graph.notes.append(f'no label: {count:,} rows with {some_of(markers)}; --unlabelled "" keeps them')
    is_insisted = table.names[column].casefold() in map(str.casefold, options.categorical or ())
    if is_judged and not is_insisted:
        _check_are_classes(classes, table.names[column], error)

    numeric = all(map(_NUMBER.fullmatch, classes))
    spellings: dict[str, str] = {}
    for name in (name for name in names if name in classes and len(name) > 1):
        plain = unicodedata.normalize("NFKC", name).rstrip(".")
        if (other := spellings.setdefault(plain.casefold(), name)) != name:
            raise error(name, f"{shown(name)} and {shown(other)} differ only in letter case, width or a stop")
    ordered = sorted(
        classes, key=lambda name: (float(name.replace(",", ".")) if numeric else name.casefold(), name)
    )
    numbers = {name: number for number, name in enumerate(ordered)}
    y = np.array([numbers.get(name, UNLABELLED) for name in names], np.int64)[codes]
    if is_judged and len(ordered) > max(100, int(np.count_nonzero(y >= 0)) // 2):
        raise DataError(
            f"{table.path}, column {shown(table.names[column])}: its {len(ordered)} different values "
            f"in {len(y)} rows are not classes; choose another label column, or group the values"
        )
    graph.y, graph.class_names = y if ordered else None, ordered


def _without_markers(names: set[str], is_text: bool, is_judged: bool, error: _Error) -> set[str]:
    """The names that do not stand for a missing label."""
    # Parquet marks a missing label as null, so text such as "N/A" is a class there.
    classes = {name for name in names if name.casefold() not in (MISSING if is_text else ("", "nan"))}
    words = {name for name in classes if not _NUMBER.fullmatch(name) and name not in ("False", "True")}
    if is_text and set(map(str.lower, words)) <= set(MISSING_NUMBER):
        classes -= words
    doubtful = {name for name in classes if name.lower() in (*_NO_CLASS, *MISSING_NUMBER * is_text)}
    if is_judged and (doubtful := {"-1"} if classes == {"-1", "0", "1"} else doubtful):
        # The option replaces all the usual markers, so each answer lists those that occur.
        markers = sorted(names - classes - {""})
        missing, kept = (",".join(cells) for cells in ([*sorted(doubtful), *markers], markers))
        advice = f'give --unlabelled="{missing}", or --unlabelled="{kept}" for a class'
        raise error(min(doubtful), f"{shown(min(doubtful))} may be a class or a missing label; {advice}")
    negative = [name for name in classes if name.startswith("-")]
    if negative == ["-1"] and classes != {"-1", "1"} and all(map(_NUMBER.fullmatch, classes)):
        classes.remove("-1")
    return classes


def _check_are_classes(classes: set[str], column: str, error: _Error) -> None:
    advice = f"if each value is a class, say so with --categorical {shown(column)}"
    if classes and all(re.match(NUMBER_LIKE, name) for name in classes):
        amounts = sorted(name for name in classes if not re.fullmatch(r"[+-]?\d+", name))
        counts_up = all(name.isdecimal() and float(name) <= len(classes) for name in classes)
        if amounts or (len(classes) > _MAX_NUMBERED_CLASSES and not counts_up):
            name = min(amounts or classes)
            raise error(name, f"{shown(name)} is a quantity, not a class; group the values, or {advice}")
    parts = {name: {part.strip(" []'\"") for part in re.split("[|;,]", name)} for name in sorted(classes)}
    uses = Counter(part for own in parts.values() for part in own)
    for name, own in parts.items():
        # "a b" and "a/b" may be several labels, or one name such as "very good". They count as several only
        # if each word is also a class by itself.
        words = set(re.split(r"\s*[\s/+&]\s*", name))
        if (len(own) > 1 and all(uses[part] > 1 for part in own)) or (len(words) > 1 and words <= classes):
            raise error(name, f"{shown(name)} is several labels, but a node can have only one; {advice}")


def read_split(table: Table, column: int) -> list[Split]:
    """The split that the column describes, or none if it is empty."""
    codes, cells = encode(table.text(column))
    parts = np.array([PARTS.get(cell.casefold(), _UNKNOWN_PART) for cell in cells.to_pylist()], int)[codes]
    if (row := first(parts == _UNKNOWN_PART)) is not None:
        raise table.error(row, column, f"{shown(cells[codes[row]])} is not train, val, test or empty")
    return [Split(*(np.flatnonzero(parts == part) for part in range(3)))] if (parts >= 0).any() else []


def _spelling(cell: str) -> str:
    """One spelling for what programs write in several: pandas saves 2 as 2.0 once a label is missing."""
    if cell.casefold() in ("true", "false"):
        return cell.capitalize()
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFC", cell))
