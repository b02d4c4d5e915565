"""What is worked out once for all calls of the same sizes, and how such a plan runs the kernels."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from fastfagcn.kernels.backends import KERNELS
from fastfagcn.kernels.cache_use import CPU_CACHES, cache_plan
from fastfagcn.kernels.interface import DTYPE_CODES, GATE_KINDS, Aggregate, EdgeDot, Walk
from fastfagcn.kernels.layout import MAX_SIZE
from fastfagcn.kernels.native import HUGE_PAGES_FROM, Form, new_tensors, run_on
from fastfagcn.kernels.streams import keep_for_current_stream


class Plan:
    """The forms of the tensors that a call makes."""

    saved: Any = None  # the signature of what a forward pass keeps

    def __init__(self, forms: Sequence[Form | None]) -> None:
        self._forms, self._is_small = forms, True
        self.backward: dict[Any, Plan] = {}
        for form in forms:
            if form is not None and prod(form[0]) * form[1].itemsize >= HUGE_PAGES_FROM:
                self._is_small = False

    def new_tensors(self) -> list[Any]:
        if self._is_small:  # Two calls of Python for each tensor would be a tenth of a small graph's time.
            return [form and torch.empty(*form[0], dtype=form[1], device=form[2]) for form in self._forms]
        return new_tensors(self._forms)


class WalkPlan(Plan):
    """How a checked `call` walks its graph to gather rows like those of `gathered`.

    `gathered` is (..., nodes, width), or if `heads` is given (nodes, heads, width). A walk gathers sources
    for each target, unless it is `transposed` or is the `backward` pass of a gate.
    """

    def __init__(
        self,
        call: Any,
        gathered: Tensor,
        forms: Sequence[Form | None],
        backward: bool = False,
        heads: int | None = None,
        gate: str | None = None,
        negative_slope: float = 0.0,
        scores_edges: bool = False,
        transposed: bool = False,
    ) -> None:
        Plan.__init__(self, forms)
        self._backend, self._device, self._is_on_gpu = call.backend, gathered.device, gathered.is_cuda
        self._transposed, self.scores_edges = transposed or backward, scores_edges
        lists = call.graph.outgoing if self._transposed else call.graph.incoming
        *leading, _, width = gathered.shape
        batch, heads = (prod(leading), 1) if heads is None else (1, heads)
        if scores_edges and (count := lists.edges * heads) > MAX_SIZE:
            raise ValueError(f"edge_score has {count:,} values, but at most {MAX_SIZE:,} are supported")
        self._is_empty = not (batch and heads and width)
        cache_use = *cache_plan(lists, width * gathered.itemsize, batch * heads, gathered), CPU_CACHES.core
        sizes = DTYPE_CODES[gathered.dtype], batch, heads, width
        self._settings = backward, *sizes, GATE_KINDS.index(gate), negative_slope, call.dropout, *cache_use

    def walk(self, graph: Any, gathered: Tensor, weights: Any, seed: Any, terms: tuple[Any, ...]) -> Walk:
        """The planned walk over one call's tensors.

        `terms` are those of the rows, the columns and the softmax, and then the edges' scores. Each is
        contiguous, or None.
        """
        if self._transposed:
            _, lists, column_scale, row_scale = graph
        else:
            lists, _, row_scale, column_scale = graph
        if self._is_on_gpu:
            keep_for_current_stream(graph.transposed() if self._transposed else graph, weights)
        weights = None if weights is None else weights.contiguous()
        given = lists, row_scale, column_scale, gathered.contiguous(), weights, False, seed
        return tuple.__new__(Walk, given + terms + self._settings)  # the quickest way to fill a NamedTuple

    def gather(self, work: Aggregate, grad_weights: Tensor | None = None) -> None:
        """Run a gather. A backward one can be followed by the products that fill `grad_weights`."""
        if self._is_empty:
            of_scores = work.grad_row_scores, work.grad_column_scores, work.grad_edge_scores
            for sums in (work.grad_parameters, *of_scores):
                if sums is not None:
                    sums.zero_()
        else:
            run_on(self._device, KERNELS[self._backend].aggregate, work)
        if grad_weights is not None and work.x is not None:
            self.dot(EdgeDot(work.walk._replace(weights=None), work.x, grad_weights))

    def dot(self, work: EdgeDot) -> None:
        if work.walk.seed is not None or self._is_empty:  # The kernels may leave dropped edges unwritten.
            work.out.zero_()
        if not self._is_empty:
            run_on(self._device, KERNELS[self._backend].edge_dot, work)
