"""What is worked out once for all calls of the same sizes, and how such a plan runs the kernels."""

from collections.abc import Callable
from math import prod
from typing import Any

from torch import Tensor

from fastfagcn.checks import accumulator_dtype
from fastfagcn.kernels.backends import KERNELS
from fastfagcn.kernels.cache_use import CPU_CACHES, cache_plan
from fastfagcn.kernels.interface import DTYPE_CODES, GATE_KINDS, Aggregate, EdgeDot, Walk
from fastfagcn.kernels.layout import ListedLayout
from fastfagcn.kernels.native import HUGE_PAGES_FROM, on_huge_pages, run_on
from fastfagcn.kernels.streams import keep_for_current_stream


def _new_on_huge_pages(like: Tensor, *shape: int, **options: Any) -> Tensor:
    return on_huge_pages(like.new_empty(*shape, **options))


class Shapes:
    """The shapes of a gather's tensors, for an x of shape (..., nodes, width) or (nodes, heads, width).

    Under a tracer, sizes may be symbols, so it uses this class and never a whole `Plan`.
    """

    new: Callable[..., Tensor] = staticmethod(Tensor.new_empty)

    def __init__(self, graph: Any, x: Tensor, has_heads: bool = False) -> None:
        rows = list(x.shape)
        width = rows.pop()  # With `*rows, width = ...`, older compilers of torch make `rows` a tuple.
        rows[place := 0 if has_heads else -1] = graph.num_targets
        # A table of terms has two numbers, such as a score and a scale, for each row.
        self.targets, self.target_terms = (*rows, width), (*rows, 2)
        rows[place] = graph.num_nodes
        self.sources, self.source_terms = (*rows, width), (*rows, 2)
        self.sums = accumulator_dtype(x.dtype)

    def new_terms(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Room for the terms of the targets and of the sources."""
        new, dtype = self.new, self.sums
        return new(x, *self.target_terms, dtype=dtype), new(x, *self.source_terms, dtype=dtype)


class Plan(Shapes):
    """How a checked `call` and its backward pass walk the graph, to gather rows like those of `x`."""

    saved_forms: list[Any] | None = None  # of the output, and of the tensors that its backward pass gets

    def __init__(
        self, call: Any, x: Tensor, has_heads: bool = False, gate: str | None = None, slope: float = 0.0
    ) -> None:
        Shapes.__init__(self, call.graph, x, has_heads)
        self._backend, self._device, self._is_on_gpu = call.backend, x.device, x.is_cuda
        shape, (incoming, outgoing, _, _) = self.sources, call.graph
        (batch, heads), width = (1, prod(shape[1:-1])) if has_heads else (prod(shape[:-2]), 1), shape[-1]
        planes, row_bytes = batch * heads, width * x.itemsize
        self._is_empty = not (planes and width)
        # Asking whether a tensor is large enough for huge pages takes a third as long as making it. So the
        # plan asks once, about a bound on all of the call's tensors.
        most_bytes = 8 * (incoming.rows + incoming.columns + incoming.edges) * planes * (width + 2)
        self.new = Tensor.new_empty if most_bytes < HUGE_PAGES_FROM else _new_on_huge_pages
        common = DTYPE_CODES[x.dtype], batch, heads, width, GATE_KINDS.index(gate), slope, call.dropout
        self._of_incoming = *common, CPU_CACHES.core, *cache_plan(incoming, row_bytes, planes, x)
        self._of_outgoing = *common, CPU_CACHES.core, *cache_plan(outgoing, row_bytes, planes, x)

    def walk(
        self, call: Any, gathered: Tensor, weights: Any, terms: Any, transposed: bool, backward: bool = False
    ) -> Walk:
        """A walk that gathers rows of the sources for each target, or if `transposed` the other way round.

        `terms` are those of the rows, the columns and the softmax, and then the edges' scores. Each is
        contiguous, or None. Only the gradient of a gate walks `backward`.
        """
        if transposed:
            (_, lists, column_scale, row_scale), settings = call.graph, self._of_outgoing
        else:
            (lists, _, row_scale, column_scale), settings = call.graph, self._of_incoming
        if is_listed := type(call.graph) is ListedLayout and call.graph.weights is weights:
            column_scale = None if weights is None else column_scale
            weights = call.graph.listed_weights[transposed]
        elif weights is not None:
            weights = weights.contiguous()
        if self._is_on_gpu:
            keep_for_current_stream(call.graph.transposed() if transposed else call.graph, weights)
        given = lists, row_scale, column_scale, gathered.contiguous(), weights, is_listed, call.seed, backward
        return tuple.__new__(Walk, given + terms + settings)  # the quickest way to fill a NamedTuple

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
