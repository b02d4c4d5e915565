"""Products of tall, narrow matrices. With no link, QKᵀV is Q(KᵀV), which takes time linear in the rows.

One matmul over a million rows can lose three digits of float32, so such sums go block by block. Each of the
two products is the other's gradient, which keeps that true in the backward pass without copying an operand.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from fastfagcn._compat import in_transform
from fastfagcn.checks import accumulator_dtype
from fastfagcn.kernels import pairwise_tiles
from fastfagcn.kernels.native import new_tensor
from fastfagcn.ops.dispatch import Backward, Gradients, define_op, kernels_can_take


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


def _without_autocast(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if is_autocast(device) else nullcontext()


def _times_small(tall: Tensor, small: Tensor, is_plain: bool) -> Tensor:
    with _without_autocast(tall.device):
        if tall.shape[0] <= pairwise_tiles.LONGEST_SUM:
            return tall @ small
        if not is_plain:
            return _times_small_op(_Factors(tall, small))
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


class _Factors(NamedTuple):
    left: Tensor
    right: Tensor


def _sum_forward(call: _Factors) -> Tensor:
    return _sum_blocks(call.left, call.right)


def _sum_backward(step: Backward[_Factors]) -> Gradients:
    (left, right), _, grad, needs = step
    is_plain = not kernels_can_take(grad)
    return {
        "left": _times_small(right, grad.T, is_plain) if "left" in needs else None,
        "right": _times_small(left, grad, is_plain) if "right" in needs else None,
    }


def _new_product(call: _Factors) -> Tensor:
    return new_tensor((call.left.shape[0], call.right.shape[1]), call.left.dtype, call.left.device)


def _times_small_forward(call: _Factors) -> Tensor:
    return torch.mm(call.left, call.right, out=_new_product(call))


def _times_small_backward(step: Backward[_Factors]) -> Gradients:
    (tall, small), _, grad, needs = step
    is_plain = not kernels_can_take(grad)
    return {
        "left": _times_small(grad, small.T, is_plain) if "left" in needs else None,
        "right": sum_over_rows(tall, grad, is_plain) if "right" in needs else None,
    }


_sum_over_rows_op = define_op(
    "pairwise_sum_over_rows",
    _sum_forward,
    fake=lambda call: call.left.new_empty(call.left.shape[1], call.right.shape[1]),
    backward=_sum_backward,
)
_times_small_op = define_op(
    "pairwise_times_small", _times_small_forward, fake=_new_product, backward=_times_small_backward
)
