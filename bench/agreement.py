"""Checks that a contender computes the same thing as the others, made before it is timed.

The limits are far wider than those of the tests, as peers round differently: some sum in 16 bits.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Answer = Tensor | Sequence[Tensor]

RELATIVE_ERROR = {"float64": 1e-9, "float32": 1e-3, "float16": 0.1, "bfloat16": 0.1}


class WrongAnswer(AssertionError):
    pass


def assert_same(actual: Answer, expected: Answer, dtype: str = "float32") -> None:
    for position, (found, wanted) in enumerate(_pairs(actual, expected)):
        error, size = _norm(found - wanted), _norm(wanted)
        if not error <= RELATIVE_ERROR[dtype] * size:
            raise WrongAnswer(f"result {position} is off by {error:.3g} beside a norm of {size:.3g}")


def assert_dropped_out(actual: Answer, expected: Answer) -> None:
    """Masks differ between contenders, so require noise that averages out around the plain result."""
    for position, (found, wanted) in enumerate(_pairs(actual, expected)):
        size = _norm(wanted)
        share = (found * wanted).sum().item() / size**2
        if not abs(share - 1) <= 0.02 + 4 / len(wanted) ** 0.5:
            raise WrongAnswer(f"result {position} is {share:.3g} times that without dropout on average")
        if _norm(found - wanted) < 0.01 * size:
            raise WrongAnswer(f"result {position} shows no dropout")


def _pairs(actual: Answer, expected: Answer) -> Iterator[tuple[Tensor, Tensor]]:
    answers = ([answer] if isinstance(answer, Tensor) else answer for answer in (actual, expected))
    for found, wanted in zip(*answers, strict=True):
        if found.shape != wanted.shape:
            raise WrongAnswer(f"shape {tuple(found.shape)}, expected {tuple(wanted.shape)}")
        precision = torch.promote_types(wanted.dtype, torch.float32)
        yield found.detach().to(precision), wanted.detach().to(precision)


def _norm(tensor: Tensor) -> float:
    # `sum` adds pairwise, whereas `norm` loses digits over millions of float32 terms on a CPU.
    return tensor.square().sum().sqrt().item()
