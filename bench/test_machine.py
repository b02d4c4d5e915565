"""What the hardware can do at most: the rates of a large copy and of a large matrix product."""

import pytest
import torch

from .cases import LIMIT, Case

COPY, MATMUL = LIMIT + "copy", LIMIT + "matmul"


def plan_copy(scope):
    yield Case("machine", detail="bytes read and written"), [COPY]


def plan_matmul(scope):
    for dtype in ("float32", "bfloat16") if scope.on_gpu else ("float32",):
        yield Case("machine", dtype=dtype, detail="square matrices"), [MATMUL]


@pytest.mark.plan.with_args(plan_copy)
def test_copy(case, peer, scope, measure):
    source = torch.rand(2**28 if scope.on_gpu else 2**26, device=scope.device)
    target = torch.empty_like(source)
    measure(lambda: target.copy_(source), work=(2 * source.nbytes, "B"))


@pytest.mark.plan.with_args(plan_matmul)
def test_matmul(case, peer, scope, measure):
    size = 8192 if scope.on_gpu else 1536
    left, right, out = torch.randn(3, size, size, device=scope.device, dtype=getattr(torch, case.dtype))
    measure(lambda: torch.mm(left, right, out=out), work=(2 * size**3, "FLOP"))
