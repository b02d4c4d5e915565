"""Progress of long work. The work only notes where it is, and nothing is printed outside `show_progress`."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import Event, Thread
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

# How often a terminal is redrawn, and how often anything else gets a line.
TERMINAL_SECONDS = 0.25
LOG_SECONDS = 10.0
_METER = "{desc}: {n_fmt}/{total_fmt} {unit} [{elapsed}<{remaining}]{postfix}"


@dataclass(eq=False)
class Stage:
    """A piece of work, of which `done` of `total` units are over. `initial` were over before it began."""

    name: str
    total: int | None = None
    unit: str = ""
    initial: int = 0
    done: int = 0
    detail: str = ""
    started: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def __str__(self) -> str:
        if not self.total:
            return f"{self.name} [{tqdm.format_interval(self.seconds)}]"
        return tqdm.format_meter(
            self.done,
            self.total,
            self.seconds,
            prefix=self.name,
            unit=self.unit,
            bar_format=_METER,
            postfix=self.detail,
            initial=self.initial,
        )


# The stages under way, outermost first, if they are being shown.
_shown: ContextVar[list[Stage]] = ContextVar("shown")


@contextmanager
def stage(name: str, total: int | None = None, unit: str = "", initial: int = 0) -> Iterator[Stage]:
    """Name the work in the block. With a `total`, the block should keep the stage's `done` up to date."""
    stages, current = _shown.get([]), Stage(name, total, unit, initial, done=initial)
    stages.append(current)
    try:
        yield current
    finally:
        stages.remove(current)


def counted(items: Iterable[T], name: str, unit: str = "blocks", total: int | None = None) -> Iterator[T]:
    """The items, as the units of a stage."""
    with stage(name, len(items) if isinstance(items, Sized) else total, unit) as current:
        for item in items:
            yield item
            current.done += 1


@contextmanager
def show_progress() -> Iterator[None]:
    """Show on standard error how far the block's reading, preparing, training and predicting have got.

    A terminal gets lines that update in place, and a file or a pipe a new line every ten seconds. Quick work
    shows nothing. A thread does the printing, so a single long call shows its time too.

    >>> with show_progress():
    ...     sum(counted(range(4), "adding", "numbers"))
    6
    """
    stages, ended = list[Stage](), Event()
    printer = Thread(target=_draw if sys.stderr.isatty() else _log, args=(stages, ended), daemon=True)
    printer.start()
    token = _shown.set(stages)
    try:
        yield
    finally:
        _shown.reset(token)
        ended.set()
        printer.join()


def _log(stages: list[Stage], ended: Event) -> None:
    while not ended.wait(LOG_SECONDS):
        if line := " > ".join(map(str, stages.copy())):
            tqdm.write(f"{line}\n", sys.stderr, end="")


def _draw(stages: list[Stage], ended: Event) -> None:
    lines: list[tqdm] = []
    while not ended.wait(TERMINAL_SECONDS):
        slow = [each for each in stages.copy() if each.seconds > TERMINAL_SECONDS]
        while len(lines) > len(slow):
            lines.pop().close()
        while len(lines) < len(slow):
            lines.append(tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True))
        for line, each in zip(lines, slow, strict=True):
            line.set_description_str(str(each))
    for line in reversed(lines):
        line.close()
