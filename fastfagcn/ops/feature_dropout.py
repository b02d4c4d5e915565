"""Dropout for dense features. On the CPU, torch's own would be a third of a training step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastfagcn._compat import in_transform
from fastfagcn.checks import FEATURE_DTYPES, check_probability
from fastfagcn.kernels.backends import INSTRUCTION_SET
from fastfagcn.kernels.interface import DTYPE_CODES
from fastfagcn.kernels.native import contiguous, extension, new_tensor, run_on
from fastfagcn.ops.dispatch import Gradients, define_op
from fastfagcn.ops.operands import dropout_seed
from fastfagcn.ops.plans import kernels_can_take
from fastfagcn.reference.dropout import dropout_factors


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """`torch.nn.functional.dropout` with another mask, which on the CPU is quick to draw and is never stored.

    Each element becomes 0 with probability p, and the others are divided by 1 − p. The mask follows
    `torch.manual_seed`. On a GPU, and for any x but a dense floating-point tensor, this is torch's function.

    >>> sorted(set(dropout(torch.ones(100), 0.75).tolist()))
    [0.0, 4.0]
    """
    check_probability("p", p)
    if training and _has_kernel(x, p):
        return _op(_new_call(x, None, None, p))
    return nn.functional.dropout(x, p, training)


def relu_dropout(x: Tensor, p: float, base: Tensor | None = None) -> Tensor:
    """base + dropout(relu(x), p), on the CPU in one pass. It may overwrite x."""
    if _has_kernel(x, p) and (base is None or _is_like(base, x)):
        return _op(_new_call(x, base, x.detach(), p))
    out = dropout(x.relu_(), p)
    return out if base is None else base + out


def _has_kernel(x: Tensor, p: float) -> bool:
    is_dense = isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested
    return is_dense and 0 < p <= 1 and x.is_cpu and x.dtype in FEATURE_DTYPES and not in_transform()


def _is_like(other: Tensor, x: Tensor) -> bool:
    return other.is_cpu and other.dtype is x.dtype and other.shape == x.shape


class _Call(NamedTuple):
    """base + dropout(x where signs > 0), which is linear in x, and so is its own gradient."""

    x: Tensor
    base: Tensor | None
    signs: Tensor | None
    seed: Tensor
    dropout: float


def _new_call(x: Tensor, base: Tensor | None, signs: Tensor | None, p: float) -> _Call:
    seed = dropout_seed(p, x.device)
    assert seed is not None
    return _Call(x, base, signs, seed, float(p))


def _check(call: _Call) -> None:
    x, base, signs, seed, _ = call
    # A traced program can be run on other tensors, and a saved one can be swapped.
    if not (x.is_cpu and seed.is_cpu):
        raise ValueError(f"x is on {x.device}, but this program was traced for training on the CPU")
    if not all(other is None or _is_like(other, x) for other in (base, signs)):
        raise ValueError("dropout needs terms of one shape, dtype and device")


def _new_result(call: _Call) -> Tensor:
    return new_tensor(call.x.shape, call.x.dtype, call.x.device)


def _drop(call: _Call, plan: Any) -> Tensor:
    x, base, signs, seed, p = call
    out, kernel = _new_result(call), extension.KERNELS[INSTRUCTION_SET].drop_elements
    run_on(
        x.device, kernel, DTYPE_CODES[x.dtype], x.numel(), *map(contiguous, (x, signs, base)), seed, p, out
    )
    return out


class Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, base: Tensor | None, call: _Call, plan: Any) -> Tensor:
        Dropout.save(ctx, call)
        return _drop(call, plan)

    @staticmethod
    def save(ctx: Any, call: _Call, *_: Any) -> None:
        ctx.save_for_backward(call.signs, call.seed)
        ctx.dropout = call.dropout

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (signs, seed), grad_base = ctx.saved_tensors, grad if ctx.needs_input_grad[1] else None
        if kernels_can_take(grad):
            return _op(_Call(grad, None, signs, seed, ctx.dropout)), grad_base, None, None
        factors = dropout_factors(grad.numel(), seed, ctx.dropout, grad.dtype).view(grad.shape)
        return (grad if signs is None else grad.masked_fill(signs <= 0, 0)) * factors, grad_base, None, None


_op = define_op("feature_dropout", _drop, _new_result, _check, function=Dropout)
