"""link(QKᵀ + shift) V in plain torch, with all the scores in memory."""

from torch import Tensor


def pairwise_matmul(q: Tensor, k: Tensor, v: Tensor, link: str | None = "relu", shift: float = 0.0) -> Tensor:
    scores = q @ k.T + shift
    if link is not None:
        scores = scores.relu() if link == "relu" else scores.sigmoid()
    return scores @ v
