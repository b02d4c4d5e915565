"""link(QKᵀ + shift) V without the matrix of scores."""

import math
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastfagcn.checks import check_matrix, check_number
from fastfagcn.kernels import pairwise_tiles
from fastfagcn.kernels.backends import DEVICE_TYPES, choose_backend
from fastfagcn.kernels.pairwise_tiling import triton_can_run
from fastfagcn.ops.dispatch import backward_needs_reference, differentiable_op, needs_reference, plain_op
from fastfagcn.ops.unlinked_product import is_autocast, unlinked_product
from fastfagcn.reference import pairwise_matmul as reference

LINKS = (None, "relu", "sigmoid")
_HAS_TRITON = "triton" in DEVICE_TYPES
# Past this the Triton kernel repeats its scores for each block of output channels, and torch's matmul wins.
_WIDEST_FOR_TRITON = 128


def pairwise_matmul(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    link: str | None = "relu",
    shift: float = 0.0,
    *,
    backend: str | None = None,
) -> Tensor:
    """out_i = Σ_j link(q_i·k_j + shift) v_j, in memory linear in the number of rows.

    q is (m, D), k is (n, D), v is (n, F) and the result is (m, F). `link` is "relu", "sigmoid" or None.
    Time grows as m·n with a link, and as m + n without. Passing one tensor as both q and k is faster.
    Precision follows autocast and `torch.set_float32_matmul_precision`, as for `torch.matmul`.

    >>> points = torch.tensor([[1.0], [2.0], [-3.0]])
    >>> pairwise_matmul(points, points, torch.ones(3, 1)).tolist()
    [[3.0], [6.0], [9.0]]
    """
    is_symmetric = k is q
    q = autocast_matrix("q", q)
    k = q if is_symmetric else autocast_matrix("k", k)
    v = autocast_matrix("v", v)
    check_matrix("k", k, columns=q.shape[1], like=q)
    check_matrix("v", v, rows=k.shape[0], like=q)
    check_link(link)
    check_finite("shift", shift)
    choose_backend(backend, q.device)

    if link is None and backend != "reference":
        return unlinked_product(q, k, v, shift=shift)
    if backend == "reference" or needs_reference():
        return reference.pairwise_matmul(q, k, v, link, shift)
    if q.shape[1] == 0:  # Every score is the shift. One channel of zeros says the same.
        q, k, is_symmetric = functional.pad(q, (0, 1)), functional.pad(k, (0, 1)), False
    return _pairwise(q, None if is_symmetric else k, v, link, float(shift), backend == "triton")


def autocast_matrix(name: str, matrix: Tensor) -> Tensor:
    """A checked matrix, in the dtype in which `torch.matmul` would read it."""
    check_matrix(name, matrix)
    if is_autocast(matrix.device) and matrix.dtype is not torch.float64:
        return matrix.to(torch.get_autocast_dtype(matrix.device.type))
    return matrix


def check_link(link: str | None) -> None:
    if link not in LINKS:
        raise ValueError(f"link must be one of {LINKS}, got {link!r}")


def check_finite(name: str, value: float) -> None:
    check_number(name, value)
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")


def _kernels(q: Tensor, v: Tensor, prefer_triton: bool) -> ModuleType:
    is_faster = _HAS_TRITON and q.is_cuda and max(q.shape[1], v.shape[1]) <= _WIDEST_FOR_TRITON
    if (prefer_triton or is_faster) and triton_can_run(q, v):
        return import_module("fastfagcn.kernels.pairwise_launch")  # Importing Triton takes a while.
    return pairwise_tiles


def _forward(q: Tensor, k: Tensor | None, v: Tensor, link: str, shift: float, prefer_triton: bool) -> Tensor:
    if len(q) == 0 or v.numel() == 0:
        return _fake_forward(q, k, v).zero_()
    return _kernels(q, v, prefer_triton).forward(q, k, v, link, shift)


def _gradients(
    grad: Tensor, q: Tensor, k: Tensor | None, v: Tensor, link: str, shift: float, prefer_triton: bool,
    needs: list[bool],
) -> list[Tensor]:  # fmt: skip
    if len(q) == 0 or v.numel() == 0:
        return [gradient.zero_() for gradient in _fake_gradients(grad, q, k, v, needs)]
    return _kernels(q, v, prefer_triton).backward(grad, q, k, v, link, shift, needs)


def _fake_forward(q: Tensor, k: Tensor | None, v: Tensor, *_: Any) -> Tensor:
    return v.new_empty((q.shape[0], v.shape[1]))


def _fake_gradients(grad: Tensor, q: Tensor, k: Any, v: Tensor, *options: Any) -> list[Tensor]:
    return [v.new_empty(x.shape) for x, needed in zip((q, k, v), options[-1], strict=True) if needed]


def _save(ctx: Any, arguments: tuple[Any, ...], _: Tensor) -> None:
    ctx.save_for_backward(*arguments[:3])
    ctx.options = arguments[3:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v = ctx.saved_tensors
    link, shift, prefer_triton = ctx.options
    needs = list(ctx.needs_input_grad[:3])
    if torch.is_grad_enabled() or backward_needs_reference(grad):
        found = reference.gradients(grad, q, k, v, link, shift, needs)
    else:
        found = _pairwise_backward(grad, q, k, v, link, shift, prefer_triton, needs)
    gradients = iter(found)
    return tuple(next(gradients) if needed else None for needed in needs)


_pairwise = differentiable_op("pairwise_matmul", _forward, _fake_forward, _save, _backward)
_pairwise_backward = plain_op("pairwise_matmul_backward", _gradients, _fake_gradients)
