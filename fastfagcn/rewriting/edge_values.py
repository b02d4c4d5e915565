"""Tensors with a row for each edge, described by how they would be computed.

They are not tensors, and exist only between the steps of a rewritten trace. Any operation that has no rule
gets the real tensor from `made`. The edges run along `axis`, which counts from the end, as broadcasting does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from itertools import zip_longest
from operator import add, mul
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastfagcn.rewriting.findings import note, running
from fastfagcn.rewriting.indices import Index

Shape = tuple[int, ...]
MOST_SCORES = 8  # Up to this many numbers for each edge are scores, whose making is not worth a mention.


class EdgeValue:
    def __init__(self, shape: Sequence[int], axis: int, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.axis, self.dtype, self.device = tuple(shape), axis, dtype, device
        self.edges = shape[axis]
        self.width = math.prod(shape) // self.edges
        self._tensor: Tensor | None = None

    def made(self) -> Tensor:
        if self._tensor is None:
            if self.width > MOST_SCORES:
                running.rows_made += 1
                note(False, running.step.why_rows_are_made)
            self._tensor = self.make().contiguous()
        return self._tensor

    def make(self) -> Tensor:
        raise NotImplementedError

    def outline(self) -> Tensor:
        """A tensor of this shape, dtype and device that has no values."""
        return torch.empty_strided(self.shape, (0,) * len(self.shape), dtype=self.dtype, device=self.device)

    def reshaped(self, shape: Shape, axis: int) -> EdgeValue:
        """The same numbers in the same order, with the edges along the new `axis`."""
        return Mapped(self, lambda rows: rows.reshape(with_rows(shape, axis, -1)), shape, axis)

    def cast(self, dtype: torch.dtype) -> EdgeValue:
        return self if dtype is self.dtype else Given(self.made().to(dtype), self.axis)


class Given(EdgeValue):
    """A real tensor."""

    def __init__(self, tensor: Tensor, axis: int) -> None:
        super().__init__(tensor.shape, axis, tensor.dtype, tensor.device)
        self._tensor = tensor

    def reshaped(self, shape: Shape, axis: int) -> EdgeValue:
        return Given(self.made().reshape(shape), axis)


class Rows(EdgeValue):
    """base[index]. A base `is_shared` if the program may edit it before the backward pass."""

    def __init__(self, base: Tensor, index: Index, axis: int, is_shared: bool, is_safe: bool = False) -> None:
        super().__init__(with_rows(base.shape, axis, index.edges), axis, base.dtype, base.device)
        self.base, self.index, self.is_shared, self.is_safe = base, index, is_shared, is_safe

    def make(self) -> Tensor:
        return self.base.index_select(self.axis, self.index.tensor)

    @cached_property
    def safe(self) -> Tensor:
        """The base in a form that may be computed on and saved for the backward pass.

        The program did neither. So it may still edit a shared base, and rows that no edge reads may hold
        anything.
        """
        return self.base if self.is_safe else self.without(self.index.unread)

    def without(self, unread: Tensor) -> Tensor:
        """The base, with each `unread` row replaced by one that an edge does read.

        An unread row gets a gradient of 0. That would turn into NaN if the row held an infinity, or led to
        one.
        """
        base, axis = self.base, self.axis
        if unread.shape[0] == 0:
            return base.clone() if self.is_shared and torch.is_grad_enabled() else base
        stand_in = base.detach().index_select(axis, self.index.tensor[:1])
        return base.index_copy(axis, unread, stand_in.expand(with_rows(base.shape, axis, unread.shape[0])))

    def computed(self, base: Tensor, axis: int | None = None) -> Rows:
        """The same rows of what was computed from `safe`."""
        return Rows(base, self.index, axis or self.axis, False, True)

    def viewed(self, base: Tensor, axis: int) -> Rows:
        """The same rows of a view of `base`."""
        return Rows(base, self.index, axis, self.is_shared, self.is_safe)

    def reshaped(self, shape: Shape, axis: int) -> EdgeValue:
        return self.viewed(self.base.reshape(with_rows(shape, axis, self.index.count)), axis)

    def cast(self, dtype: torch.dtype) -> EdgeValue:
        return self if dtype is self.dtype else self.viewed(self.base.to(dtype), self.axis)


class Projected(Rows):
    """One number for each of `rows`, by a linear map that `fa_aggregate` may be able to do itself."""

    def __init__(self, rows: Rows, weight: Tensor, bias: Tensor | None, shape: Shape, axis: int) -> None:
        EdgeValue.__init__(self, shape, axis, rows.dtype, rows.device)
        self.rows, self.weight, self.bias = rows, weight, bias
        self.index, self.is_shared, self.is_safe = rows.index, False, True

    @cached_property
    def base(self) -> Tensor:  # type: ignore[override]
        scores = functional.linear(self.rows.safe, self.weight, self.bias)
        return scores.view(with_rows(self.shape, self.axis, -1))

    def reshaped(self, shape: Shape, axis: int) -> EdgeValue:
        return Projected(self.rows, self.weight, self.bias, shape, axis)


class Combined(EdgeValue):
    """Parts of one dtype, broadcast against each other. None of them is of the same class as the whole."""

    operation: Any

    def __init__(self, parts: Sequence[EdgeValue]) -> None:
        self.parts: list[EdgeValue] = [inner for part in parts for inner in self.parts_of(part)]
        first = parts[0]
        super().__init__(broadcast([part.shape for part in parts]), first.axis, first.dtype, first.device)

    @classmethod
    def of(cls, parts: Sequence[EdgeValue]) -> EdgeValue:
        return parts[0] if len(parts) == 1 else cls(parts)

    @classmethod
    def parts_of(cls, value: EdgeValue) -> list[EdgeValue]:
        return value.parts if isinstance(value, cls) else [value]

    def make(self) -> Tensor:
        narrow_first = sorted(self.parts, key=lambda part: part.width)
        return reduce(self.operation, [part.made() for part in narrow_first])

    def reshaped(self, shape: Shape, axis: int) -> EdgeValue:
        shapes = {1: with_rows((1,) * len(shape), axis, self.edges), self.width: shape}
        if any(part.width not in shapes for part in self.parts):
            return super().reshaped(shape, axis)
        return type(self)([part.reshaped(shapes[part.width], axis) for part in self.parts])

    def cast(self, dtype: torch.dtype) -> EdgeValue:
        # Rounding each part to a narrower type would lose more than rounding the whole.
        if dtype.itemsize <= self.dtype.itemsize:
            return super().cast(dtype)
        return type(self)([part.cast(dtype) for part in self.parts])


class Sum(Combined):
    operation = add


class Product(Combined):
    operation = mul


class Joined(EdgeValue):
    """Parts of one dtype, side by side in the last dimension."""

    def __init__(self, parts: Sequence[EdgeValue]) -> None:
        self.parts, self.sizes, first = parts, [part.shape[-1] for part in parts], parts[0]
        super().__init__((*first.shape[:-1], sum(self.sizes)), first.axis, first.dtype, first.device)

    def make(self) -> Tensor:
        return torch.cat([part.made() for part in self.parts], -1)


class Mapped(EdgeValue):
    """A linear function of each row of `inner`, which can therefore wait until the rows have been summed."""

    def __init__(
        self, inner: EdgeValue, function: Callable[[Tensor], Tensor], shape: Shape, axis: int
    ) -> None:
        super().__init__(shape, axis, inner.dtype, inner.device)
        self.inner, self.function = inner, function

    def make(self) -> Tensor:
        return self.function(self.inner.made())


class Transposed(EdgeValue):
    """A matrix with a column for each edge. Older attention code scores it as `a.mm(rows.t())`."""

    def __init__(self, inner: EdgeValue) -> None:
        super().__init__(inner.shape[::-1], -1, inner.dtype, inner.device)
        self.inner = inner

    def make(self) -> Tensor:
        return self.inner.made().t()


class Gate(EdgeValue):
    """A gate of `gated_aggregate`, or the leaky relu that a softmax over the edges of `groups` may absorb."""

    def __init__(self, kind: str, score: EdgeValue, slope: float = 1.0, groups: Index | None = None) -> None:
        super().__init__(score.shape, score.axis, score.dtype, score.device)
        self.kind, self.score, self.slope, self.groups = kind, score, slope, groups
        self._step = running.step

    def made(self) -> Tensor:
        """The report blames the gate's line for making these rows, and not the line that uses them."""
        user, running.step = running.step, self._step
        try:
            return super().made()
        finally:
            running.step = user

    def make(self) -> Tensor:
        score = self.score.made()
        score = score if self.slope == 1 else functional.leaky_relu(score, self.slope)
        if self.groups is not None:
            return softmax_by_index(score, self.axis, self.groups.tensor, self.groups.count)
        return score if self.kind == "leaky_relu" else getattr(torch, self.kind)(score)

    def reshaped(self, shape: Shape, axis: int) -> EdgeValue:
        return Gate(self.kind, self.score.reshaped(shape, axis), self.slope, self.groups)


def softmax_by_index(score: Tensor, dim: int, index: Tensor, count: int) -> Tensor:
    """The softmax over each group of rows that share a number in `index`, as PyG computes it."""
    spread = index.long().view(with_rows((1,) * score.dim(), dim, -1)).expand_as(score)
    zeros = score.new_zeros(with_rows(score.shape, dim, count))
    peaks = zeros.scatter_reduce(dim, spread, score.detach(), "amax", include_self=False)
    powers = (score - peaks.index_select(dim, index)).exp()
    return powers / zeros.scatter_add(dim, spread, powers).index_select(dim, index)


def with_rows(shape: Sequence[int], axis: int, rows: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = rows
    return tuple(sizes)


def broadcast(shapes: Sequence[Shape]) -> Shape:
    """`torch.broadcast_shapes` for sizes that are known to fit and to be positive, in a tenth of its time."""
    return tuple(map(max, zip_longest(*map(reversed, shapes), fillvalue=1)))[::-1]


def has_edge_values(values: Sequence[Any]) -> bool:
    for value in values:
        if isinstance(value, EdgeValue) or (type(value) in (list, tuple) and has_edge_values(value)):
            return True
    return False


def made(value: Any) -> Any:
    """An argument or a result, with real tensors for its edge values."""
    if type(value) in (list, tuple):
        return type(value)(map(made, value))
    return value.made() if isinstance(value, EdgeValue) else value
