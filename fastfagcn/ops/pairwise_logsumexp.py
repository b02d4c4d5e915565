"""log Σ_j exp(q_i·k_j) without the matrix of scores."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastfagcn.checks import accumulator_dtype, check_matrix
from fastfagcn.kernels.backends import choose_backend
from fastfagcn.ops.dispatch import Gradients, define_op, differentiate
from fastfagcn.ops.pairwise_matmul import autocast_matrix, choose_tiles
from fastfagcn.ops.plans import kernels_can_take, restore_tensors, save_tensors
from fastfagcn.ops.unlinked_product import without_autocast
from fastfagcn.reference import pairwise_losses as reference


def pairwise_logsumexp(
    q: Tensor, k: Tensor, skip_diagonal: bool = False, *, backend: str | None = None
) -> Tensor:
    """out_i = log Σ_j exp(q_i·k_j), in memory linear in the number of rows.

    q is (m, D) and k is (n, D). The result is (m,), in float32, or in float64 for float64. `skip_diagonal`
    leaves out j = i, also if m ≠ n. A row with no term left gives −∞, and passes on no gradient.

    Time grows as m·n. Passing one tensor as both q and k is faster, so divide it by the root of a temperature
    rather than q by the whole. Precision follows autocast, as for `pairwise_matmul`.

    >>> points = torch.tensor([[100.0], [200.0]])
    >>> pairwise_logsumexp(points, points, skip_diagonal=True).tolist()
    [20000.0, 20000.0]
    """
    is_symmetric = k is q
    q = autocast_matrix("q", q)
    k = q if is_symmetric else autocast_matrix("k", k)
    if not isinstance(skip_diagonal, bool):  # A temperature given in this place must not pass for True.
        raise TypeError(f"skip_diagonal must be True or False, got {type(skip_diagonal).__name__}")
    choose_backend(backend, q.device)
    call = _Call(q, None if is_symmetric else k, skip_diagonal, backend == "triton")
    _check(call)
    if backend == "reference":
        return _reference(call)
    if q.shape[1] == 0:  # Every score is 0. One channel of zeros says the same.
        call = _Call(functional.pad(q, (0, 1)), functional.pad(k, (0, 1)), *call[2:])
    return _op(call)


class _Call(NamedTuple):
    q: Tensor
    k: Tensor | None  # None means q
    skip_diagonal: bool
    prefer_triton: bool

    @property
    def keys(self) -> Tensor:
        return self.q if self.k is None else self.k

    @property
    def is_empty(self) -> bool:
        return len(self.q) == 0 or len(self.keys) == 0


# The result, and each row's peak and sum of exp(score − peak). The backward pass needs the last
# two apart: at a score of 10,000, rounding the result would change every weight by up to 0.05%.
_Results = tuple[Tensor, Tensor, Tensor]


def _check(call: _Call) -> None:
    check_matrix("q", call.q)
    if call.k is not None:
        check_matrix("k", call.k, columns=call.q.shape[1], like=call.q)


def _reference(call: _Call) -> Tensor:
    with without_autocast(call.q.device):
        return reference.pairwise_logsumexp(call.q, call.keys, call.skip_diagonal)


def _of_empty_sums(call: _Call) -> _Results:
    sums = call.q.new_zeros(call.q.shape[0], dtype=accumulator_dtype(call.q.dtype))
    return sums.log(), torch.zeros_like(sums), sums


def _sum(call: _Call, plan: Any) -> _Results:
    if call.is_empty:
        return _of_empty_sums(call)
    peaks, sums = choose_tiles(call.q, call.keys, call.prefer_triton).exp_sums(*call[:3])
    return peaks + sums.log(), peaks, sums


class PairwiseLogsumexp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor | None, call: _Call, plan: Any) -> Tensor:
        return PairwiseLogsumexp.save(ctx, call, plan, _sum(call, plan))

    @staticmethod
    def save(ctx: Any, call: _Call, plan: Any, results: _Results) -> Tensor:
        q, k, *ctx.options = call
        return save_tensors(ctx, None, results[0], (q, k, *results[1:]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        q, k, peaks, sums = restore_tensors(ctx, grad)[0]
        call, needs = _Call(q, k, *ctx.options), ctx.needs_input_grad
        if torch.is_grad_enabled() or not kernels_can_take(grad):
            return differentiate(_reference, call, needs, grad)
        factors = (grad / sums).masked_fill(sums == 0, 0)
        return *_gradients_op(_GradientsCall(call, peaks, factors, *needs[:2])), None, None


class _GradientsCall(NamedTuple):
    """The gradient of score ij is factor_i exp(q_i·k_j − peak_i)."""

    call: _Call
    peaks: Tensor
    factors: Tensor
    for_q: bool
    for_k: bool


def _zero_gradients(step: _GradientsCall) -> Any:
    inputs: Any = zip(step.call[:2], step[3:], strict=True)
    return tuple(x.new_zeros(x.shape) if is_wanted else None for x, is_wanted in inputs)


def _gradients(step: _GradientsCall, plan: Any) -> tuple[Tensor | None, Tensor | None]:
    call, peaks, factors, *wanted = step
    if call.is_empty:
        return _zero_gradients(step)
    tiles = choose_tiles(call.q, call.keys, call.prefer_triton)
    found = iter(tiles.softmax_products(call.q, call.k, peaks, factors, call.skip_diagonal, wanted))
    of_q, of_k = (next(found).to(call.q.dtype) if is_wanted else None for is_wanted in wanted)
    return of_q, of_k


_gradients_op = define_op("pairwise_logsumexp_backward", _gradients, _zero_gradients)
_op = define_op(
    "pairwise_logsumexp", _sum, _of_empty_sums, _check, function=PairwiseLogsumexp, reference=_reference
)
