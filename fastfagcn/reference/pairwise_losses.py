"""The all-pairs losses in plain torch, with all the scores in memory."""

import torch
from torch import Tensor
from torch.nn import functional

from fastfagcn.checks import accumulator_dtype


def softplus(scores: Tensor) -> Tensor:
    """torch's returns the score itself above a threshold. Its default, 20, is too low for float64."""
    return functional.softplus(scores, threshold=40)


def gram_bce_loss(u: Tensor, edge_index: Tensor, pos_weight: float | Tensor = 1.0) -> Tensor:
    scores = _scores(u, u)
    is_edge = _marked(edge_index.flip(0), u.shape[0])
    return torch.where(is_edge, pos_weight * softplus(-scores), softplus(scores)).mean()


def softplus_sum(u: Tensor, skipped: Tensor) -> Tensor:
    is_skipped = _marked(skipped, u.shape[0])
    return softplus(_scores(u, u)).masked_fill(is_skipped | is_skipped.T, 0).sum()


def pairwise_logsumexp(q: Tensor, k: Tensor, skip_diagonal: bool = False) -> Tensor:
    scores = _scores(q, k)
    if skip_diagonal:
        rows, columns = (torch.arange(count, device=q.device) for count in scores.shape)
        scores = scores.masked_fill(rows[:, None] == columns, -torch.inf)
    return scores.logsumexp(dim=1)


def _scores(q: Tensor, k: Tensor) -> Tensor:
    dtype = accumulator_dtype(q.dtype)
    return q.to(dtype) @ k.to(dtype).T


def _marked(pairs: Tensor, count: int) -> Tensor:
    """A square matrix that is True at these rows and columns."""
    marks = pairs.new_zeros((count, count), dtype=torch.bool)
    return marks.index_put((pairs[0], pairs[1]), marks.new_ones(()))
