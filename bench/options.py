"""The options of a run, which `fastfagcn bench` and `pytest bench` share."""

import argparse
import os
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path

from .cases import SETS


def add_run_options(add: Callable[..., object]) -> None:
    add(
        "--set",
        choices=SETS,
        default="quick",
        help="quick: generated graphs, a few minutes; standard: the published figures; full: all",
    )
    add(
        "--on",
        action="append",
        metavar="GRAPH",
        help="a file or a named graph in place of the set's; may be repeated",
    )
    # The command's options for reading tables, such as --nodes, which it passes on as one JSON object.
    add("--tables", help=argparse.SUPPRESS)
    add("--width", type=widths, metavar="F,...", help="feature widths in place of the set's")
    for name, what in (("group", "groups"), ("graph", "graphs"), ("peer", "contenders")):
        add(
            f"--{name}",
            type=patterns,
            metavar="NAME,...",
            help=f"only these {what}; * matches anything, and a leading ! leaves out",
        )
    add_device_and_data(add)
    add("--out", type=Path, metavar="FILE", help="add to this file (default: a new one in results/)")
    add(
        "--seconds",
        type=float,
        metavar="S",
        help="time per measurement (default: 0.2 on a CPU, 0.06 on a GPU)",
    )
    add("--memory", type=float, metavar="GIB", help="cap for a CPU run (default: 80%% of what is free)")


def add_device_and_data(add: Callable[..., object]) -> None:
    add("--device", choices=("cpu", "cuda"), help="default: cuda where there is one")
    add(
        "--data",
        type=Path,
        default=Path(os.environ.get("FASTFAGCN_DATA", Path(__file__).parents[2] / "shared" / "data")),
        metavar="FOLDER",
        help="the .npz files of the public graphs (default: $FASTFAGCN_DATA)",
    )


def patterns(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def widths(text: str) -> list[int]:
    values = [int(part) for part in text.split(",")]
    if min(values) < 1:
        raise ValueError(text)
    return values


def matches(name: str, wanted: list[str] | None) -> bool:
    left_out = [pattern[1:] for pattern in wanted or () if pattern.startswith("!")]
    kept = [pattern for pattern in wanted or () if not pattern.startswith("!")] or ["*"]
    return any(fnmatchcase(name, p) for p in kept) and not any(fnmatchcase(name, p) for p in left_out)
