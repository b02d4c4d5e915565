"""Reads the label and split columns of a node table."""

import re
import unicodedata

import numpy as np

from fastfagcn.data.dataset import UNLABELLED, Split
from fastfagcn.data.errors import DataError, shown
from fastfagcn.data.table import Table, encode, first

_MISSING = {"", "?", "#n/a", "<na>", "n/a", "nan", "null"}
_PARTS = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("val", "valid", "validation", "dev"), 1),
    **dict.fromkeys(("test", "testing"), 2),
    **dict.fromkeys((*_MISSING, "na", "none"), -1),
}
_UNKNOWN_PART = -2
_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?", re.ASCII)


def read_labels(table: Table, column: int) -> tuple[np.ndarray, list[str]]:
    """Each row's class, or -1, and the classes' names in numeric or else alphabetical order."""
    codes, cells = encode(table.text(column))
    # Parquet marks a missing label as null, so text such as "N/A" is a class there.
    missing = _MISSING if table.delimiter else {"", "nan"}
    names = ["" if cell.casefold() in missing else _spelling(cell) for cell in cells.to_pylist()]
    classes = set(names) - {""}

    def error(name: str, problem: str) -> DataError:
        return table.error(int((codes == names.index(name)).argmax()), column, problem)

    advice = "leave the cell empty for a node without a label, or rename the class"
    if table.delimiter and "NA" in classes:
        classes.remove("NA")
        if not all(_NUMBER.fullmatch(name) or name in ("False", "True") for name in classes):
            raise error("NA", f"'NA' may be a class or a missing label; {advice}")
    if numeric := all(map(_NUMBER.fullmatch, classes)):
        if classes == {"-1", "0", "1"}:
            raise error("-1", f"among 0 and 1, -1 may be a class or a missing label; {advice}")
        if classes != {"-1", "1"} and [name for name in classes if name.startswith("-")] == ["-1"]:
            classes.remove("-1")

    spellings: dict[str, str] = {}
    for name in names:
        if (
            name in classes
            and len(name) > 1
            and (other := spellings.setdefault(name.casefold(), name)) != name
        ):
            raise error(name, f"the classes {shown(name)} and {shown(other)} differ only in letter case")
    ordered = sorted(
        classes, key=lambda name: (float(name.replace(",", ".")) if numeric else name.casefold(), name)
    )
    numbers = {name: number for number, name in enumerate(ordered)}
    y = np.array([numbers.get(name, UNLABELLED) for name in names], np.int64)[codes]
    if len(ordered) > max(100, int(np.count_nonzero(y >= 0)) // 2):
        raise DataError(
            f"{table.path}, column {shown(table.names[column])}: its {len(ordered)} different values "
            f"in {len(y)} rows are not classes; choose another label column, or group the values"
        )
    return y, ordered


def read_split(table: Table, column: int) -> list[Split]:
    """The split that the column describes, or none if it is empty."""
    codes, cells = encode(table.text(column))
    parts = np.array([_PARTS.get(cell.casefold(), _UNKNOWN_PART) for cell in cells.to_pylist()], int)[codes]
    if (row := first(parts == _UNKNOWN_PART)) is not None:
        raise table.error(row, column, f"{shown(cells[codes[row]])} is not train, val, test or empty")
    return [Split(*(np.flatnonzero(parts == part) for part in range(3)))] if (parts >= 0).any() else []


def _spelling(cell: str) -> str:
    """One spelling for what programs write in several: pandas saves 2 as 2.0 once a label is missing."""
    if cell.casefold() in ("true", "false"):
        return cell.capitalize()
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFC", cell))
