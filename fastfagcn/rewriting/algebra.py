"""Arithmetic on edge values that moves as much work as it can from the edges to the nodes."""

from collections.abc import Sequence
from functools import reduce
from operator import mul
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastfagcn.checks import PLAIN_TYPES
from fastfagcn.ops.sparse_products import edge_dot
from fastfagcn.rewriting.edge_values import (
    EdgeValue,
    Given,
    Joined,
    Product,
    Projected,
    Rows,
    Sum,
    broadcast,
    with_rows,
)
from fastfagcn.rewriting.findings import note_fused, running

Constant = Tensor | float  # the same for every edge


def aligned(operands: Sequence[Any]) -> list[Any] | None:
    """Each operand as an edge value or a constant. None unless all of them agree on where the edges are."""
    first = next(operand for operand in operands if isinstance(operand, EdgeValue))
    axis, found = first.axis, []
    for operand in operands:
        if isinstance(operand, Tensor):
            if type(operand) not in PLAIN_TYPES or operand.layout is not torch.strided or not operand.numel():
                return None
            if operand.dim() >= -axis and operand.shape[axis] != 1:
                operand = Given(operand, axis)
        if isinstance(operand, EdgeValue) and (operand.axis != axis or operand.edges != first.edges):
            return None
        found.append(operand)
    return found


def _on_every_edge(constant: Constant, like: EdgeValue) -> Given:
    tensor = torch.as_tensor(constant, dtype=like.dtype, device=like.device)
    return Given(tensor.expand(broadcast([tensor.shape, (like.edges, *[1] * (-like.axis - 1))])), like.axis)


def _widest_rows(parts: Sequence[EdgeValue]) -> int | None:
    places = [place for place, part in enumerate(parts) if isinstance(part, Rows)]
    return max(places, key=lambda place: parts[place].width, default=None)


def scaled(value: EdgeValue, factor: Constant) -> EdgeValue:
    match value:
        case Rows():
            return value.computed(value.safe * factor)
        case Given():
            return Given(value.made() * factor, value.axis)
        case Sum():
            return Sum([scaled(part, factor) for part in value.parts])
        case Joined():
            is_shared = not isinstance(factor, Tensor) or factor.shape[-1:] in ((), (1,))
            factors = [factor] * len(value.parts) if is_shared else factor.split(value.sizes, -1)  # type: ignore[union-attr]
            return Joined(list(map(scaled, value.parts, factors)))
        case Product(parts=parts) if (place := _widest_rows(parts)) is not None:
            return Product([*parts[:place], scaled(parts[place], factor), *parts[place + 1 :]])
    return Product([value, _on_every_edge(factor, value)])


def shifted(value: EdgeValue, term: Constant) -> EdgeValue:
    parts = Sum.parts_of(value)
    if (place := _widest_rows(parts)) is None:
        return Sum([value, _on_every_edge(term, value)])
    rows: Any = parts[place]
    return Sum.of([*parts[:place], rows.computed(rows.safe + term), *parts[place + 1 :]])


def projected(value: EdgeValue, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> EdgeValue:
    """`functional.linear` with a matrix. Under autocast, its `dtype` is not that of the value."""
    is_score, size = weight.shape[0] == 1, value.shape[-1]
    match value:
        case Rows() if is_score and value.dtype is weight.dtype is dtype:
            return Projected(value, weight, bias, (*value.shape[:-1], 1), value.axis)
        case Rows():
            running.gains += 1
            return value.computed(functional.linear(value.safe, weight, bias))
        case Joined() | Sum() if isinstance(value, Joined) or all(p.shape[-1] == size for p in value.parts):
            weights = (
                weight.split(value.sizes, 1) if isinstance(value, Joined) else [weight] * len(value.parts)
            )
            terms = zip(value.parts, weights, [bias, *[None] * len(weights)], strict=False)
            return Sum.of([projected(*term, dtype) for term in terms])
        case Product():
            across, along = _split_by_channels(value)
            out: EdgeValue | None = None
            if len(along) == 1 and not isinstance(along[0], Given):
                out = Product([projected(along[0], weight, None, dtype), *[p.cast(dtype) for p in across]])
            elif is_score and (dots := summed(scaled(value, weight[0].to(value.dtype)))) is not None:
                out = dots.cast(dtype)
            if out is not None:
                return out if bias is None else shifted(out, bias.to(dtype))
    return Given(functional.linear(value.made(), weight, bias), value.axis)


def summed(value: EdgeValue) -> EdgeValue | None:
    """The sum over the last dimension, which is kept. None if that needs all the rows."""
    match value:
        case Rows():
            return value.computed(value.safe.sum(-1, keepdim=True).to(value.dtype))
        case Given():
            return Given(value.made().sum(-1, keepdim=True).to(value.dtype), value.axis)
        case Joined() | Sum() if isinstance(value, Joined) or len({p.shape[-1] for p in value.parts}) == 1:
            terms: list[Any] = list(map(summed, value.parts))
            return None if None in terms else Sum.of(terms)
        case Product():
            across, along = _split_by_channels(value)
            total = summed(along[0]) if len(along) == 1 else _dots(along)
            return None if total is None else Product.of([total, *across])
    return None


def _split_by_channels(product: Product) -> tuple[list[EdgeValue], list[EdgeValue]]:
    """The factors that are the same across the last dimension, and those that vary along it."""
    return [p for p in product.parts if p.shape[-1] == 1], [p for p in product.parts if p.shape[-1] > 1]


def _dots(factors: Sequence[Any]) -> Given | None:
    if not all(isinstance(factor, Rows) for factor in factors):
        return None
    ends = sorted({rows.index for rows in factors}, key=lambda index: index.tensor.data_ptr())
    if len(ends) != 2:
        return None
    # A dot product can use the graph of either direction. Rows 0 and 1 of an edge list give the usual one.
    sources, targets = ends[::-1] if id(ends[1]) in ends[0].graphs else ends
    shape, first = broadcast([rows.shape for rows in factors]), factors[0]
    sides = []
    for end in (targets, sources):
        nodes = reduce(mul, [rows.safe for rows in factors if rows.index is end])
        nodes = nodes.expand(with_rows(shape, first.axis, -1)).movedim(first.axis, 0)
        sides.append(nodes if nodes.dim() < 4 else nodes.flatten(1, -2))
    dots = edge_dot(sides[0], sides[1], targets.graph_from(sources)).to(first.dtype)
    note_fused("the products of two ends' rows run as edge_dot")
    return Given(edges_in_place(dots, (*shape[:-1], 1), first.axis), first.axis)


def edges_in_place(rows: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """A kernel's result, whose rows come first, in `shape` but for the number of rows along `axis`."""
    others = list(shape)
    del others[axis]
    if len(shape) > -axis:
        return rows.reshape(-1, *others).movedim(0, axis).contiguous()
    return rows if list(rows.shape[1:]) == others else rows.reshape(-1, *others)
