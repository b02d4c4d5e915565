"""link(QKᵀ + shift) V without the matrix of scores."""

from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastfagcn.checks import check_finite, check_matrix
from fastfagcn.kernels import pairwise_tiles
from fastfagcn.kernels.backends import DEVICE_TYPES, choose_backend
from fastfagcn.kernels.pairwise_tiling import triton_can_run
from fastfagcn.ops.dispatch import Gradients, define_op, differentiate
from fastfagcn.ops.plans import kernels_can_take, restore_tensors, save_tensors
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
    _check_factors(q, k, v)
    check_link(link)
    check_finite("shift", shift)
    choose_backend(backend, q.device)

    if link is None and backend != "reference":
        return unlinked_product(q, k, v, shift=shift)
    if backend == "reference" or link is None:
        return reference.pairwise_matmul(q, k, v, link, shift)
    if q.shape[1] == 0:  # Every score is the shift. One channel of zeros says the same.
        q, k, is_symmetric = functional.pad(q, (0, 1)), functional.pad(k, (0, 1)), False
    return _op(_Call(q, None if is_symmetric else k, v, link, float(shift), backend == "triton"))


def autocast_matrix(name: str, matrix: Tensor) -> Tensor:
    """A checked matrix, in the dtype in which `torch.matmul` would read it."""
    check_matrix(name, matrix)
    if is_autocast(matrix.device) and matrix.dtype is not torch.float64:
        return matrix.to(torch.get_autocast_dtype(matrix.device.type))
    return matrix


def check_link(link: str | None) -> None:
    if link not in LINKS:
        raise ValueError(f"link must be one of {LINKS}, got {link!r}")


def _check_factors(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_matrix("k", k, columns=q.shape[-1], like=q)
    check_matrix("v", v, rows=k.shape[0], like=q)


class _Call(NamedTuple):
    q: Tensor
    k: Tensor | None  # None means q
    v: Tensor
    link: str
    shift: float
    prefer_triton: bool

    @property
    def is_empty(self) -> bool:
        return len(self.q) == 0 or self.v.numel() == 0


def choose_tiles(q: Tensor, v: Tensor, prefer_triton: bool) -> ModuleType:
    """One of two modules that have the same functions."""
    is_faster = _HAS_TRITON and q.is_cuda and max(q.shape[1], v.shape[1]) <= _WIDEST_FOR_TRITON
    if (prefer_triton or is_faster) and triton_can_run(q, v):
        return import_module("fastfagcn.kernels.pairwise_launch")  # Importing Triton takes a while.
    return pairwise_tiles


def _reference(call: _Call) -> Tensor:
    return reference.pairwise_matmul(
        call.q, call.q if call.k is None else call.k, call.v, call.link, call.shift
    )


def _check(call: _Call) -> None:
    check_matrix("q", call.q)
    _check_factors(call.q, call.q if call.k is None else call.k, call.v)


def _zero_result(call: _Call) -> Tensor:
    return call.v.new_zeros((call.q.shape[0], call.v.shape[1]))


def _multiply(call: _Call, plan: Any) -> Tensor:
    if call.is_empty:
        return _zero_result(call)
    return choose_tiles(call.q, call.v, call.prefer_triton).forward(*call[:5])


class PairwiseMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor | None, v: Tensor, call: _Call, plan: Any) -> Tensor:
        return PairwiseMatmul.save(ctx, call, plan, _multiply(call, plan))

    @staticmethod
    def save(ctx: Any, call: _Call, plan: Any, out: Tensor) -> Tensor:
        q, k, v, *ctx.options = call
        return save_tensors(ctx, None, out, (q, k, v))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        call, needs = _Call(*restore_tensors(ctx, grad)[0], *ctx.options), ctx.needs_input_grad
        if torch.is_grad_enabled() or not kernels_can_take(grad):
            return differentiate(_reference, call, needs, grad)
        return *_gradients_op(_GradientsCall(call, grad, *needs[:3])), None, None


class _GradientsCall(NamedTuple):
    call: _Call
    grad: Tensor
    for_q: bool
    for_k: bool
    for_v: bool


_Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # of q, k and v


def _zero_gradients(step: _GradientsCall) -> Any:
    inputs: Any = zip(step.call[:3], step[2:], strict=True)
    return tuple(x.new_zeros(x.shape) if is_wanted else None for x, is_wanted in inputs)


def _gradients(step: _GradientsCall, plan: Any) -> _Gradients:
    call, grad, *wanted = step
    if call.is_empty:
        return _zero_gradients(step)
    found = iter(choose_tiles(call.q, call.v, call.prefer_triton).backward(grad, *call[:5], wanted))
    of_q, of_k, of_v = (next(found) if is_wanted else None for is_wanted in wanted)
    return of_q, of_k, of_v


_gradients_op = define_op("pairwise_matmul_backward", _gradients, _zero_gradients)
_op = define_op(
    "pairwise_matmul", _multiply, _zero_result, _check, function=PairwiseMatmul, reference=_reference
)
