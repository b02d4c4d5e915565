"""Rows scaled to one length. Left to autograd, this takes twice as many passes over the matrix."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfagcn.checks import accumulator_dtype
from fastfagcn.kernels.native import new_tensor
from fastfagcn.ops.dispatch import Gradients, define_op, differentiate
from fastfagcn.ops.plans import kernels_can_take

_MIN_NORM = 1e-12


def unit_rows(x: Tensor, length: float = 1.0) -> Tensor:
    """Each row of x divided by its own length, and multiplied by `length`. A zero row stays zero."""
    return _op(_Call(x, float(length)))


class _Call(NamedTuple):
    x: Tensor
    length: float


def _inverse_norms(x: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=accumulator_dtype(x.dtype))
    # Dividing a zero row by a small number instead would give it a huge gradient.
    return torch.where(norms > _MIN_NORM, norms, 1.0).reciprocal()


def _reference(call: _Call) -> Tensor:
    return (call.x * (call.length * _inverse_norms(call.x))).to(call.x.dtype)


def _new_result(call: _Call) -> Tensor:
    return new_tensor(call.x.shape, call.x.dtype, call.x.device)


def _scale(call: _Call, plan: Any) -> Tensor:
    return torch.mul(call.x, call.length * _inverse_norms(call.x), out=_new_result(call))


class UnitRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: _Call, plan: Any) -> Tensor:
        UnitRows.save(ctx, call)
        return _scale(call, plan)

    @staticmethod
    def save(ctx: Any, call: _Call, *_: Any) -> None:
        ctx.save_for_backward(call.x)
        ctx.length = call.length

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (x,), length = ctx.saved_tensors, ctx.length
        if torch.is_grad_enabled() or not kernels_can_take(grad):
            return differentiate(_reference, _Call(x, length), ctx.needs_input_grad, grad)
        # The gradient, scaled like the row, less its part along the row.
        inverse = _inverse_norms(x)
        scaled = grad * (length * inverse)
        along = (scaled * x).sum(1, keepdim=True) * inverse.square()
        return scaled.addcmul_(x, along, value=-1).to(x.dtype), None, None


_op = define_op("unit_rows", _scale, _new_result, function=UnitRows, reference=_reference)
