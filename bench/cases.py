"""What is measured: a run's scope, its cases, and the roles of the contenders in a case.

A benchmark is a test marked with a plan, which lists the cases for a scope and who competes in each:

    def plan(scope):
        for graph in scope.graphs(quick=["skewed"], standard=["cora", "arxiv-like"]):
            yield Case("spmm", graph, width=32), [OURS, "torch CSR", "limit: bare gather"]

    @pytest.mark.plan.with_args(plan)
    def test_spmm(case, peer, measure):
        measure(lambda: ..., check=lambda result: assert_same(result, expected))
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

OURS = "fastfagcn"
LIMIT = "limit: "
SETS = ("quick", "standard", "full")

T = TypeVar("T")


def role_of(peer: str) -> Literal["ours", "variant", "limit", "peer"]:
    """Only a "peer" can be the fastest peer. A variant is this package with other settings or inputs."""
    if peer == OURS:
        return "ours"
    if peer.startswith(OURS):
        return "variant"
    return "limit" if peer.startswith(LIMIT) else "peer"


@dataclass(frozen=True)
class Case:
    """One row of a group's table. `detail` holds whatever else tells it from the other rows."""

    group: str
    graph: str = ""
    width: int = 0
    dtype: str = "float32"
    dropout: float = 0.0
    detail: str = ""

    @property
    def label(self) -> str:
        parts = [
            Path(self.graph).name,
            f"F={self.width}" if self.width else "",
            self.dtype if self.dtype != "float32" else "",
            self.detail,
        ]
        return ", ".join(filter(None, parts))


@dataclass(frozen=True)
class Scope:
    """The named set and the device of a run, and the graphs and widths that the user put in its place."""

    name: str
    device: str
    own_graphs: Sequence[str] = ()
    own_widths: Sequence[int] = ()

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def pick(
        self,
        quick: Sequence[T] = (),
        standard: Sequence[T] = (),
        full: Sequence[T] = (),
        gpu: Sequence[T] | None = None,
    ) -> list[T]:
        """This set's values. On a GPU, `gpu` replaces `standard`; the full set adds `full` to it."""
        if self.name == "quick":
            return list(quick)
        usual = gpu if self.on_gpu and gpu is not None else standard
        return list(dict.fromkeys([*usual, *(full if self.name == "full" else ())]))

    def graphs(self, **choices: Sequence[str]) -> list[str]:
        """Like `pick`, but the user's graphs take the place of any that the set has."""
        picked = self.pick(**choices)
        return list(self.own_graphs) if picked and self.own_graphs else picked

    def widths(self, **choices: Sequence[int]) -> list[int]:
        """Like `pick`, but the user's widths take the place of any that the set has."""
        picked = self.pick(**choices)
        return list(self.own_widths) if picked and self.own_widths else picked
