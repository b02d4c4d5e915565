"""The gates of `gated_aggregate`, as functions of each edge's score. Torch derives their slopes."""

import torch
from torch import Tensor
from torch.nn import functional

from fastfagcn.checks import scale_dtype
from fastfagcn.kernels.interface import GATE_KINDS
from fastfagcn.reference.sparse import gather_rows, scatter_rows, spmm

GATES = tuple(filter(None, GATE_KINDS))


def gate_coefficients(
    edge_index: Tensor,
    num_targets: int,
    target_score: Tensor | None,
    source_score: Tensor | None,
    edge_score: Tensor | None,
    gate: str,
    negative_slope: float,
) -> Tensor:
    """gate(target_score[i] + source_score[j] + edge_score) for each edge j→i.

    Each score has a column for each head. One that is None counts as 0, and at least one is given.
    """
    sources, targets = edge_index[0], edge_index[1]
    ends = (target_score, targets), (source_score, sources)
    terms = [gather_rows(score, nodes) for score, nodes in ends if score is not None]
    terms += [] if edge_score is None else [edge_score]
    scores = sum(terms[1:], terms[0])
    if gate == "identity":
        return scores.clone() if scores is edge_score else scores
    if gate == "softmax":
        return _softmax(functional.leaky_relu(scores, negative_slope), targets, num_targets)
    return getattr(torch, gate)(scores)


def _softmax(scores: Tensor, targets: Tensor, num_targets: int) -> Tensor:
    """Over each target's edges. A score of minus infinity masks its edge, even if that leaves none."""
    lowest = scores.new_full((num_targets, scores.shape[1]), torch.finfo(scores.dtype).min)
    peaks = lowest.scatter_reduce(0, targets.unsqueeze(1).expand_as(scores), scores.detach(), "amax")
    powers = (scores - gather_rows(peaks, targets)).exp()
    # The terms of a hub's denominator are added one by one, which would lose digits of float32.
    sums = scatter_rows(powers.to(scale_dtype(scores.device)), targets, num_targets)
    return powers * gather_rows(sums.masked_fill(sums == 0, 1).reciprocal().to(scores.dtype), targets)


def weigh_heads(values: Tensor, edge_index: Tensor, weights: Tensor, num_targets: int) -> Tensor:
    """out[i, h] = Σ_{j→i} weights[edge, h] · values[j, h], in the accumulator's dtype."""
    return spmm(values.transpose(0, 1), edge_index, weights.t(), num_targets).transpose(0, 1)
