"""The sum of an edge value over each target's edges, by the kernel that fits it."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add, mul
from typing import Any

import torch
from torch import Tensor

from fastfagcn.checks import MAX_WIDTH
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.layout import MAX_SIZE
from fastfagcn.ops.fa_aggregate import fa_aggregate
from fastfagcn.ops.gated_aggregate import gated_aggregate
from fastfagcn.ops.sparse_products import spmm
from fastfagcn.rewriting.algebra import edges_in_place
from fastfagcn.rewriting.edge_values import (
    MOST_SCORES,
    EdgeValue,
    Gate,
    Given,
    Joined,
    Mapped,
    Product,
    Projected,
    Rows,
    Shape,
    Sum,
    broadcast,
    with_rows,
)
from fastfagcn.rewriting.findings import note_fused, running
from fastfagcn.rewriting.indices import Index

# With a gate for each channel the kernels save memory traffic, but no arithmetic. Torch is faster until the
# gates outgrow the cache.
FEWEST_WIDE_GATES = 1 << 22
_LARGEST_WEIGHT_OF_TERMS = 16


def fused_sum(value: EdgeValue, targets: Index) -> Tensor | None:
    """None if nothing is gained over summing the real rows."""
    if not 1 < value.width <= MAX_WIDTH:
        return None
    *others, widest = sorted(Product.parts_of(value), key=lambda part: (part.width, isinstance(part, Rows)))
    match widest:
        case Sum() if not _needs_wide_weights(others, widest) and not any(map(_magnifies, others)):
            return reduce(add, [_sum(Product.of([*others, term]), targets) for term in widest.parts])
        case Joined() if all(other.shape[-1] == 1 for other in others):
            return torch.cat([_sum(Product.of([*others, part]), targets) for part in widest.parts], -1)
        case Mapped() if not others:
            return widest.function(_sum(widest.inner, targets))
    return _sum_of_product([*others, widest], targets)


def _needs_wide_weights(factors: Sequence[EdgeValue], terms: Sum) -> bool:
    """Whether summing term by term is in vain, as a factor as wide as the terms must be made anyway."""
    wide = [factor for factor in factors if factor.width == terms.width]
    has_real_term = any(isinstance(term, Given) for term in terms.parts)
    are_gates_fused = not _has_few_wide_gates(terms.width, terms.edges)
    return any(
        has_real_term or not (isinstance(factor, Rows) or (isinstance(factor, Gate) and are_gates_fused))
        for factor in wide
    )


def _has_few_wide_gates(width: int, edges: int) -> bool:
    return MOST_SCORES < width < FEWEST_WIDE_GATES / edges


def _magnifies(factor: EdgeValue) -> bool:
    """Whether a weight could blow up the rounding of terms that cancel, as in (x[i] - x[j]) / distance."""
    return isinstance(factor, Given) and not factor.made().detach().abs().max() <= _LARGEST_WEIGHT_OF_TERMS


def _sum(value: EdgeValue, targets: Index) -> Tensor:
    if (out := fused_sum(value, targets)) is not None:
        return out
    rows = value.made()
    zeros = rows.new_zeros(with_rows(value.shape, value.axis, targets.count))
    return zeros.index_add_(value.axis, targets.tensor, rows)


def _at(end: Index, parts: Sequence[EdgeValue]) -> tuple[list[Any], list[EdgeValue]]:
    """The parts that are rows of this end, and the rest."""
    is_there = [isinstance(part, Rows) and part.index is end for part in parts]
    pairs = list(zip(parts, is_there, strict=True))
    return [part for part, there in pairs if there], [part for part, there in pairs if not there]


def _sum_of_product(factors: list[EdgeValue], targets: Index) -> Tensor | None:
    """A target's factors are the same for all its edges, so they multiply the sum. The widest is last."""
    of_targets, inside = _at(targets, factors)
    first, rows = factors[0], [factor for factor in inside if isinstance(factor, Rows)]
    out = _gather(rows[-1].index, targets, inside, of_targets) if rows and rows[-1].width > 1 else None
    if out is None and of_targets and of_targets[-1].width > 1:
        note_fused("the target's own row multiplies the sum")
        degrees = targets.degrees.view(-1, *[1] * (-first.axis - 1))
        out = _sum(Product.of(inside), targets) if inside else degrees
        out = reduce(mul, [rows.safe for rows in of_targets], out)
    return out


def _gather(sources: Index, targets: Index, inside: list[EdgeValue], of_targets: list[Rows]) -> Tensor | None:
    of_sources, weights = _at(sources, inside)
    heads = _Heads(inside, weights)
    gate = next((part for part in weights if _is_fusable(part, targets)), None)
    if heads.channels == 1 and _has_few_wide_gates(heads.count, targets.edges):
        return None
    if gate is not None and all(part.width == 1 for part in weights if part is not gate):
        weights = [part for part in weights if part is not gate]
    elif heads.channels == 1 and heads.count > 1:  # Every channel has a weight of its own.
        return None
    else:
        gate = None
    if heads.count * max(targets.edges, targets.count, sources.count) > MAX_SIZE:
        return None

    # Constant numbers for each node, such as the degrees' roots, cost the kernels nothing.
    scales = [[rows for rows in side if _is_scale(rows)] for side in (of_targets, of_sources)]
    of_targets, of_sources = ([r for r in side if not _is_scale(r)] for side in (of_targets, of_sources))
    graph, edge_score = targets.graph_from(sources), None
    if weights:
        tensor = Product.of([*weights, *scales[0], *scales[1]]).made()
        if gate is None and heads.count > 1:
            edge_score = heads.of(tensor)
        else:
            graph = graph.with_weights(tensor.reshape(-1))
    elif any(scales):
        graph = graph.with_scales(_scale(scales[0], targets), _scale(scales[1], sources))

    is_plain = (
        gate is None
        and edge_score is None
        and len(of_sources) == 1
        and not (weights and tensor.requires_grad)
    )
    # A plain spmm neither saves its input nor computes on unread rows, so it needs no safe copy.
    values = of_sources[0].base if is_plain else None
    out = _fagcn_layer(gate, of_sources, targets, graph) if gate is not None else None
    if out is None:
        values = heads.values(reduce(mul, [r.safe for r in of_sources]) if values is None else values)
        if gate is not None:
            out = _gated(values, graph, gate, heads, sources, targets)
        elif edge_score is not None:
            out = gated_aggregate(values, graph, None, None, gate="identity", edge_score=edge_score)
            note_fused("the weighted sum of heads runs as gated_aggregate")
        else:
            out = spmm(values, graph)
            note_fused("the sum of rows runs as spmm")
    return reduce(mul, [rows.safe for rows in of_targets], edges_in_place(out, heads.shape, heads.axis))


class _Heads:
    """Reads a product's dimensions as heads, and then channels, along which no weight varies."""

    def __init__(self, factors: Sequence[EdgeValue], weights: Sequence[EdgeValue]) -> None:
        self.shape, self.axis = broadcast([factor.shape for factor in factors]), factors[0].axis
        self.sizes = self._without_rows(self.shape)
        of_weights = self._without_rows(broadcast([(1,) * len(self.shape), *[w.shape for w in weights]]))
        self.split = max((place + 1 for place, size in enumerate(of_weights) if size > 1), default=0)
        self.count, self.channels = math.prod(self.sizes[: self.split]), math.prod(self.sizes[self.split :])

    def _without_rows(self, shape: Shape) -> Shape:
        return shape[: self.axis] + shape[len(shape) + self.axis + 1 :]

    def _rows_first(self, tensor: Tensor, sizes: Shape, *result: int) -> Tensor:
        if len(self.shape) > -self.axis:
            tensor = tensor[(None,) * (len(self.shape) - tensor.dim())].movedim(self.axis, 0)
        if tensor.shape[1:] != sizes:
            tensor = tensor.expand(-1, *sizes)
        return tensor if tensor.shape[1:] == result else tensor.reshape(-1, *result)

    def values(self, nodes: Tensor) -> Tensor:
        """As (n, H, C), or as (n, C) for one head."""
        return self._rows_first(nodes, self.sizes, *[self.count][: self.count > 1], self.channels)

    def of(self, scores: Tensor) -> Tensor:
        """As (rows, H), or as (rows,) for one head."""
        sizes = self.sizes[: self.split] + (1,) * (len(self.sizes) - self.split)
        return self._rows_first(scores, sizes, *[self.count][: self.count > 1])


def _is_scale(rows: Rows) -> bool:
    return rows.width == 1 and not rows.base.requires_grad


def _scale(factors: Sequence[Rows], end: Index) -> Tensor:
    if not factors:
        return torch.ones(end.count, device=end.tensor.device)
    return reduce(mul, [rows.safe.reshape(-1) for rows in factors])


def _is_fusable(part: EdgeValue, targets: Index) -> bool:
    return isinstance(part, Gate) and part.kind != "leaky_relu" and part.groups in (None, targets)


def _gated(values: Tensor, graph: Graph, gate: Any, heads: _Heads, sources: Index, targets: Index) -> Tensor:
    of_targets, rest = _at(targets, Sum.parts_of(gate.score))
    of_sources, rest = _at(sources, rest)
    terms = [rows.safe for rows in of_targets], [rows.safe for rows in of_sources], [p.made() for p in rest]
    target, source, edge = (heads.of(reduce(add, side)) if side else None for side in terms)
    out = gated_aggregate(
        values, graph, target, source, gate=gate.kind, edge_score=edge, negative_slope=gate.slope
    )
    note_fused(f"the {gate.kind} gate and its sum run as one gated_aggregate")
    # The softmax saves its result, which the program's own sum did not.
    return out.clone() if gate.kind == "softmax" and running.step.is_result_shared else out


def _fagcn_layer(gate: Any, of_sources: list[Rows], targets: Index, graph: Graph) -> Tensor | None:
    """If the gate is a tanh of two linear scores of the rows that are summed, the kernel scores them too."""
    rows, scores = of_sources[0], Sum.parts_of(gate.score)
    if (
        gate.kind != "tanh"
        or len(of_sources) > 1
        or len(rows.shape) > 2
        or rows.axis != -2
        or len(scores) != 2
    ):
        return None
    if not all(isinstance(score, Projected) and score.rows.base is rows.base for score in scores):
        return None
    pair: list[Any] = _at(targets, scores)[0] + _at(rows.index, scores)[0]
    if len(pair) != 2 or pair[0].index is pair[1].index or pair[0].rows.axis != -2 or pair[1].rows.axis != -2:
        return None
    biases = [score.bias for score in pair if score.bias is not None]
    unread = rows.index.unread
    x = rows.without(unread[targets.degrees[unread] == 0] if unread.shape[0] else unread)
    note_fused("the tanh gate, its scores and its sum run as one fa_aggregate")
    return fa_aggregate(
        x, graph, torch.cat([s.weight for s in pair]), reduce(add, biases) if biases else None
    )
