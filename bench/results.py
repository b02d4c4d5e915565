"""The results file: JSON Lines, one line for the machine of each run and one for each measurement."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .cases import Case

MEASURED, OUT_OF_MEMORY, WRONG_ANSWER, FAILED = "measured", "out of memory", "wrong answer", "failed"


@dataclass(frozen=True)
class Result:
    """`seconds` is a median and `spread` its interquartile range. One call does `work` of the `unit`."""

    status: str
    seconds: float = 0.0
    spread: float = 0.0
    rounds: int = 0
    peak_bytes: int | None = None
    work: float | None = None
    unit: str = ""
    edges: int | None = None
    note: str = ""


@dataclass(frozen=True)
class Run:
    machines: list[dict[str, Any]]
    cases: dict[Case, dict[str, Result]]


def new_path(set_name: str) -> Path:
    return Path("results", f"{set_name}-{time.strftime('%Y%m%d-%H%M%S')}.jsonl")


def append_line(path: Path, line: dict[str, Any]) -> None:
    """The file is closed after every line, so that a run that is killed keeps what it has measured."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(line) + "\n")


def read_run(path: Path) -> Run:
    """Where a measurement was repeated into the same file, the last one counts."""
    run = Run([], {})
    for number, text in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        try:
            line = json.loads(text)
            if "machine" not in line:
                run.cases.setdefault(Case(**line["case"]), {})[line["peer"]] = Result(**line["result"])
            elif line["machine"] not in run.machines:
                run.machines.append(line["machine"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path}, line {number}: not a benchmark result") from error
    if not run.machines:
        raise ValueError(f"{path} holds no benchmark results")
    return run
