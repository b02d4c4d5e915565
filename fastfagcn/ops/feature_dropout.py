"""Dropout for the models' dense features. On the CPU, torch's own would be a third of a training step."""

from typing import NamedTuple

from torch import Tensor, nn

from fastfagcn._compat import in_transform
from fastfagcn.checks import FEATURE_DTYPES
from fastfagcn.kernels.backends import INSTRUCTION_SET
from fastfagcn.kernels.interface import DTYPE_CODES
from fastfagcn.kernels.native import extension, new_tensor, run_on
from fastfagcn.ops.dispatch import Backward, Gradients, define_op, kernels_can_take
from fastfagcn.ops.operands import draw_seed
from fastfagcn.reference.dropout import dropout_factors


def feature_dropout(x: Tensor, p: float) -> Tensor:
    """Like `torch.nn.functional.dropout(x, p)`, with another mask, which on the CPU is never stored."""
    return _op(_new_call(x, None, None, p)) if _has_kernel(x, p) else nn.functional.dropout(x, p)


def relu_dropout(x: Tensor, p: float, base: Tensor | None = None) -> Tensor:
    """base + feature_dropout(relu(x), p), on the CPU in one pass. It may overwrite x."""
    if _has_kernel(x, p) and (base is None or _is_like(base, x)):
        return _op(_new_call(x, base, x.detach(), p))
    out = feature_dropout(x.relu_(), p)
    return out if base is None else base + out


def _has_kernel(x: Tensor, p: float) -> bool:
    return 0 < p <= 1 and x.is_cpu and x.dtype in FEATURE_DTYPES and not in_transform()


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
    seed = draw_seed(p, x.device)
    assert seed is not None
    return _Call(x, base, signs, seed, float(p))


def _check_replay(call: _Call) -> None:
    if not (call.x.is_cpu and call.seed.is_cpu):
        raise ValueError(f"x is on {call.x.device}, but this program was traced for training on the CPU")
    if not all(other is None or _is_like(other, call.x) for other in (call.base, call.signs)):
        raise ValueError("this program was traced for terms of one shape, dtype and device")


def _new_result(call: _Call) -> Tensor:
    return new_tensor(call.x.shape, call.x.dtype, call.x.device)


def _forward(call: _Call) -> Tensor:
    x, out, kernel = call.x, _new_result(call), extension.KERNELS[INSTRUCTION_SET].drop_elements
    operands = [None if tensor is None else tensor.contiguous() for tensor in (x, call.signs, call.base)]
    run_on(x.device, kernel, DTYPE_CODES[x.dtype], x.numel(), *operands, call.seed, call.dropout, out)
    return out


def _backward(step: Backward[_Call]) -> Gradients:
    call, grad = step.call, step.grad
    gradients: Gradients = {"base": grad if "base" in step.needs else None}
    if kernels_can_take(grad):
        return gradients | {"x": _op(call._replace(x=grad))}
    grad = grad if call.signs is None else grad.masked_fill(call.signs <= 0, 0)
    factors = dropout_factors(grad.numel(), call.seed, call.dropout, grad.dtype)
    return gradients | {"x": grad * factors.view(grad.shape)}


_op = define_op(
    "feature_dropout",
    _forward,
    fake=_new_result,
    backward=_backward,
    unread=lambda _: ("x", "base"),
    check=_check_replay,
)
