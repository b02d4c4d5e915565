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
    if not 0 < p <= 1 or not x.is_cpu or x.dtype not in FEATURE_DTYPES or in_transform():
        return nn.functional.dropout(x, p)
    seed = draw_seed(p, x.device)
    assert seed is not None
    return _op(_Call(x, seed, float(p)))


class _Call(NamedTuple):
    x: Tensor
    seed: Tensor
    dropout: float


def _check_replay(call: _Call) -> None:
    if not (call.x.is_cpu and call.seed.is_cpu):
        raise ValueError(f"x is on {call.x.device}, but this program was traced for training on the CPU")


def _new_result(call: _Call) -> Tensor:
    return new_tensor(call.x.shape, call.x.dtype, call.x.device)


def _forward(call: _Call) -> Tensor:
    x, out, kernel = call.x, _new_result(call), extension.KERNELS[INSTRUCTION_SET].drop_elements
    run_on(x.device, kernel, DTYPE_CODES[x.dtype], x.numel(), x.contiguous(), call.seed, call.dropout, out)
    return out


def _backward(step: Backward[_Call]) -> Gradients:
    call, grad = step.call, step.grad
    if kernels_can_take(grad):
        return {"x": _op(call._replace(x=grad))}
    return {"x": grad * dropout_factors(grad.numel(), call.seed, call.dropout, grad.dtype).view(grad.shape)}


_op = define_op(
    "feature_dropout",
    _forward,
    fake=_new_result,
    backward=_backward,
    unread=lambda _: ("x",),
    check=_check_replay,
)
