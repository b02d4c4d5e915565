"""What was fused, what was left and why, told to whoever accelerated the running model."""

import re
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from torch import nn


class Conversion(NamedTuple):
    """What `accelerate` did with one layer or one line of code, and why."""

    name: str  # of the layer, or of the module that was called, as in `named_modules`
    layer: nn.Module | None
    converted: bool
    reason: str
    line: str = ""  # as "file:number"

    def __str__(self) -> str:
        place = self.line or f"{self.name or 'the model'} ({type(self.layer).__name__})"
        return f"{place}: {'converted' if self.converted else 'left'}; {self.reason}"


class Findings:
    """The distinct conversions of one model. Each goes to `report` when it is first found."""

    def __init__(self, report: Callable[[Conversion], object] | None = None) -> None:
        self.report = report
        self.found: dict[tuple[str, str], Conversion] = {}
        # The user is warned if this many more calls fuse nothing. It is 0 once no warning is due.
        self.calls_until_warning = 0

    def add(self, conversion: Conversion) -> None:
        if (key := (conversion.line or conversion.name, conversion.reason)) not in self.found:
            self.found[key] = conversion
            if self.report is not None:
                self.report(conversion)


class _Running(threading.local):
    findings: Findings | None = None
    name: str = ""
    module: nn.Module | None = None
    step: Any = None  # the rewritten operation that is being run
    has_met_gathers = False  # whether a graph with gathers has run since this was last cleared
    is_unrepeatable = False  # whether the running call has done something that a second try would do twice
    gains = 0  # how often this thread has saved work, by a kernel or by computing on the nodes
    rows_made = 0  # how often it has had to make wide rows that had waited
    is_too_small = False  # whether the running call is to be left wholly as written
    has_nothing_to_trace = False  # whether a trace of the running call showed no gathers


running = _Running()


def note(converted: bool, reason: str, line: str | None = None) -> None:
    """Record a finding about a line, which by default is that of the running step."""
    running.gains += converted
    if (findings := running.findings) is not None:
        line = running.step.line if line is None else line
        if (line or running.name, reason) not in findings.found:
            findings.add(Conversion(running.name, running.module, converted, reason, line))


def note_fused(what: str, line: str | None = None) -> None:
    if running.findings is not None:
        running.findings.calls_until_warning = 0
    note(True, what, line)


_PLUMBING = re.compile(r"[/\\](torch|fastfagcn[/\\]rewriting)[/\\]|contextlib\.py$|^<eval_with_key>")
# PyG writes each layer's `propagate` to a temporary file.
_LIBRARIES = re.compile(r"[/\\]torch_(geometric|scatter)[/\\.]|_(propagate|edge_updater)_\w+\.py$")


@lru_cache(maxsize=4096)
def users_line(places: tuple[tuple[str, int], ...]) -> str:
    """Of a call stack that starts at its innermost call, the first line that is the user's, or else PyG's."""
    places = tuple(place for place in places if not _PLUMBING.search(place[0]))
    of_users = [place for place in places if not _LIBRARIES.search(place[0])]
    of_layers = [place for place in places if re.search(r"_conv\.py$", place[0])]
    return "{}:{}".format(*next(iter((*of_users, *of_layers, *places)))) if places else ""
