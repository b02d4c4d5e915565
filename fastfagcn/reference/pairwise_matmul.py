"""link(QKᵀ + shift) V in plain torch, with all the scores in memory."""

import torch
from torch import Tensor


def pairwise_matmul(q: Tensor, k: Tensor, v: Tensor, link: str | None = "relu", shift: float = 0.0) -> Tensor:
    scores = q @ k.T + shift
    if link is not None:
        scores = scores.relu() if link == "relu" else scores.sigmoid()
    return scores @ v


def gradients(
    grad: Tensor, q: Tensor, k: Tensor | None, v: Tensor, link: str, shift: float, needs: list[bool]
) -> tuple[Tensor, ...]:
    """Those of the gradients of q, k and v that `needs` asks for, differentiable in turn. No k means q."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the gradients apart when one tensor plays several parts.
        q, v = q.view_as(q), v.view_as(v)
        k = q if k is None else k.view_as(k)
        out = pairwise_matmul(q, k, v, link, shift)
    wanted = [x for x, needed in zip((q, k, v), needs, strict=True) if needed]
    return torch.autograd.grad(out, wanted, grad, create_graph=create_graph)
