"""Dropout for the models' dense features. On the CPU, torch's own would be a third of a training step."""

from typing import Any

from torch import Tensor, nn

from fastfagcn.checks import FEATURE_DTYPES
from fastfagcn.kernels.drop_elements import drop_elements
from fastfagcn.ops.dispatch import backward_needs_reference, differentiable_op, needs_reference
from fastfagcn.ops.operands import draw_seed
from fastfagcn.reference.dropout import dropout_factors


def feature_dropout(x: Tensor, p: float) -> Tensor:
    """Like `torch.nn.functional.dropout(x, p)`, with another mask, which on the CPU is never stored."""
    if not 0 < p <= 1 or not x.is_cpu or x.dtype not in FEATURE_DTYPES or needs_reference():
        return nn.functional.dropout(x, p)
    return _drop(x, draw_seed(p, x.device), float(p))


def _save(ctx: Any, arguments: tuple[Any, ...], _: Tensor) -> None:
    _, seed, ctx.dropout = arguments
    ctx.save_for_backward(seed)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    (seed,) = ctx.saved_tensors
    if backward_needs_reference(grad):
        return (grad * dropout_factors(grad.numel(), seed, ctx.dropout, grad.dtype).view(grad.shape),)
    return (_drop(grad, seed, ctx.dropout),)


_drop = differentiable_op(
    "feature_dropout", drop_elements, lambda x, *_: x.new_empty(x.shape), _save, _backward
)
