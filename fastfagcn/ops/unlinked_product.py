"""Products of tall, narrow matrices. With no link, QKᵀV is Q(KᵀV), which takes time linear in the rows.

One matmul over a million rows can lose three digits of float32, so such sums go block by block. Each of the
two products is the other's gradient, which keeps that true in the backward pass without copying an operand.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfagcn._compat import in_transform
from fastfagcn.checks import accumulator_dtype
from fastfagcn.kernels import pairwise_tiles
from fastfagcn.kernels.native import new_tensor
from fastfagcn.ops.dispatch import Gradients, define_op
from fastfagcn.ops.plans import kernels_can_take


def unlinked_product(q: Tensor, k: Tensor, v: Tensor, *, scale: float = 1.0, shift: float = 0.0) -> Tensor:
    """scale · (QKᵀ + shift) V, in v's dtype. Sums over all rows could overflow 16-bit floats."""
    dtype = accumulator_dtype(v.dtype)
    out = _times_small(q.to(dtype), scale * sum_over_rows(k.to(dtype), v.to(dtype)), in_transform())
    return (out + scale * shift * v.sum(dim=0, dtype=dtype) if shift else out).to(v.dtype)


def sum_over_rows(left: Tensor, right: Tensor, is_plain: bool = False) -> Tensor:
    """leftᵀ right. `is_plain` asks for nothing but torch's own operations."""
    if is_plain or left.shape[0] <= pairwise_tiles.LONGEST_SUM or in_transform():
        return _sum_blocks(left, right)
    return _sum_over_rows_op(_Factors(left, right))


def is_autocast(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def without_autocast(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if is_autocast(device) else nullcontext()


def _times_small(tall: Tensor, small: Tensor, is_plain: bool) -> Tensor:
    with without_autocast(tall.device):
        if tall.shape[0] <= pairwise_tiles.LONGEST_SUM:
            return tall @ small
        if not is_plain:
            return _times_small_op(_Factors(tall, small))
        blocks, rest = _row_blocks(tall)  # so that torch's own gradient of `small` goes block by block
        products = torch.bmm(blocks, small.expand(blocks.shape[0], -1, -1))
        return torch.cat([products.reshape(tall.shape[0] - rest.shape[0], small.shape[1]), rest @ small])


def _sum_blocks(left: Tensor, right: Tensor) -> Tensor:
    with without_autocast(left.device):
        if left.shape[0] <= pairwise_tiles.LONGEST_SUM:
            return left.T @ right
        (left_blocks, left_rest), (right_blocks, right_rest) = _row_blocks(left), _row_blocks(right)
        return (left_blocks.mT @ right_blocks).sum(dim=0) + left_rest.T @ right_rest


def _row_blocks(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Whole blocks as (blocks, rows, channels), and the rows left over."""
    count, length = matrix.shape[0] // pairwise_tiles.LONGEST_SUM, pairwise_tiles.LONGEST_SUM
    blocks = matrix.narrow(0, 0, count * length).reshape(count, length, matrix.shape[1])
    return blocks, matrix[count * length :]


class _Factors(NamedTuple):
    left: Tensor
    right: Tensor


def _save_factors(ctx: Any, call: _Factors, *_: Any) -> None:
    ctx.save_for_backward(*call)


def _sum(call: _Factors, plan: Any) -> Tensor:
    return _sum_blocks(call.left, call.right)


class SumOverRows(torch.autograd.Function):
    save = staticmethod(_save_factors)

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, call: _Factors, plan: Any) -> Tensor:
        _save_factors(ctx, call)
        return _sum(call, plan)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (left, right), needs, is_plain = ctx.saved_tensors, ctx.needs_input_grad, not kernels_can_take(grad)
        grad_left = _times_small(right, grad.T, is_plain) if needs[0] else None
        return grad_left, _times_small(left, grad, is_plain) if needs[1] else None, None, None


def _new_product(left: Tensor, right: Tensor) -> Tensor:
    return new_tensor((left.shape[0], right.shape[1]), left.dtype, left.device)


def _multiply(call: _Factors, plan: Any) -> Tensor:
    return torch.mm(*call, out=_new_product(*call))


class TimesSmall(torch.autograd.Function):
    save = staticmethod(_save_factors)

    @staticmethod
    def forward(ctx: Any, tall: Tensor, small: Tensor, call: _Factors, plan: Any) -> Tensor:
        _save_factors(ctx, call)
        return _multiply(call, plan)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (tall, small), needs, is_plain = ctx.saved_tensors, ctx.needs_input_grad, not kernels_can_take(grad)
        grad_tall = _times_small(grad, small.T, is_plain) if needs[0] else None
        return grad_tall, sum_over_rows(tall, grad, is_plain) if needs[1] else None, None, None


_sum_over_rows_op = define_op(
    "pairwise_sum_over_rows",
    _sum,
    lambda call: _new_product(call.left.T, call.right),
    function=SumOverRows,
)
_times_small_op = define_op(
    "pairwise_times_small", _multiply, lambda call: _new_product(*call), function=TimesSmall
)
