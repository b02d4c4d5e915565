"""Products of tall, narrow matrices. With no link, QKᵀV is Q(KᵀV), which takes time linear in the rows.

One matmul over a million rows can lose three digits of float32, so such sums go block by block. Each of the
two products is the other's gradient, which keeps that true in the backward pass without copying an operand.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fastfagcn.checks import accumulator_dtype
from fastfagcn.kernels import pairwise_tiles
from fastfagcn.kernels.native import new_tensor
from fastfagcn.ops.dispatch import backward_needs_reference, differentiable_op, needs_reference


def unlinked_product(q: Tensor, k: Tensor, v: Tensor, *, scale: float = 1.0, shift: float = 0.0) -> Tensor:
    """scale · (QKᵀ + shift) V, in v's dtype. Sums over all rows could overflow 16-bit floats."""
    dtype = accumulator_dtype(v.dtype)
    out = _times_small(q.to(dtype), scale * sum_over_rows(k.to(dtype), v.to(dtype)), needs_reference())
    return (out + scale * shift * v.sum(dim=0, dtype=dtype) if shift else out).to(v.dtype)


def sum_over_rows(left: Tensor, right: Tensor, is_plain: bool = False) -> Tensor:
    """leftᵀ right. `is_plain` asks for nothing but torch's own operations."""
    if is_plain or left.shape[0] <= pairwise_tiles.LONGEST_SUM or needs_reference():
        return _sum_blocks(left, right)
    return _sum_over_rows_op(left, right)


def is_autocast(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def _without_autocast(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if is_autocast(device) else nullcontext()


def _times_small(tall: Tensor, small: Tensor, is_plain: bool) -> Tensor:
    with _without_autocast(tall.device):
        if tall.shape[0] <= pairwise_tiles.LONGEST_SUM:
            return tall @ small
        if not is_plain:
            return _times_small_op(tall, small)
        blocks, rest = _row_blocks(tall)  # so that torch's own gradient of `small` goes block by block
        products = torch.bmm(blocks, small.expand(blocks.shape[0], -1, -1))
        return torch.cat([products.reshape(tall.shape[0] - rest.shape[0], small.shape[1]), rest @ small])


def _sum_blocks(left: Tensor, right: Tensor) -> Tensor:
    with _without_autocast(left.device):
        if left.shape[0] <= pairwise_tiles.LONGEST_SUM:
            return left.T @ right
        (left_blocks, left_rest), (right_blocks, right_rest) = _row_blocks(left), _row_blocks(right)
        return (left_blocks.mT @ right_blocks).sum(dim=0) + left_rest.T @ right_rest


def _row_blocks(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Whole blocks as (blocks, rows, channels), and the rows left over."""
    count, length = matrix.shape[0] // pairwise_tiles.LONGEST_SUM, pairwise_tiles.LONGEST_SUM
    blocks = matrix.narrow(0, 0, count * length).reshape(count, length, matrix.shape[1])
    return blocks, matrix[count * length :]


def _multiply(tall: Tensor, small: Tensor) -> Tensor:
    return torch.mm(tall, small, out=new_tensor((tall.shape[0], small.shape[1]), tall.dtype, tall.device))


def _save(ctx: Any, arguments: tuple[Any, ...], _: Tensor) -> None:
    ctx.save_for_backward(*arguments)


def _sum_over_rows_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (left, right), (for_left, for_right) = ctx.saved_tensors, ctx.needs_input_grad
    is_plain = backward_needs_reference(grad)
    return (
        _times_small(right, grad.T, is_plain) if for_left else None,
        _times_small(left, grad, is_plain) if for_right else None,
    )


def _times_small_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (tall, small), (for_tall, for_small) = ctx.saved_tensors, ctx.needs_input_grad
    is_plain = backward_needs_reference(grad)
    return (
        _times_small(grad, small.T, is_plain) if for_tall else None,
        sum_over_rows(tall, grad, is_plain) if for_small else None,
    )


_sum_over_rows_op = differentiable_op(
    "pairwise_sum_over_rows",
    _sum_blocks,
    lambda a, b: a.new_empty(a.shape[1], b.shape[1]),
    _save,
    _sum_over_rows_backward,
)
_times_small_op = differentiable_op(
    "pairwise_times_small",
    _multiply,
    lambda a, b: a.new_empty(a.shape[0], b.shape[1]),
    _save,
    _times_small_backward,
)
