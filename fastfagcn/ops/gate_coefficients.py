"""The gates of `gated_aggregate`, one for each edge and head."""

from torch import Tensor

from fastfagcn.checks import check_dense, check_device, check_floating
from fastfagcn.graph.graph import Graph
from fastfagcn.ops.gated_aggregate import as_columns, checked_scores
from fastfagcn.ops.operands import check_graph
from fastfagcn.reference import gates as reference


def gate_coefficients(
    graph: Graph,
    target_score: Tensor,
    source_score: Tensor,
    *,
    gate: str = "tanh",
    edge_score: Tensor | None = None,
    negative_slope: float = 0.2,
) -> Tensor:
    """gate(target_score[i] + source_score[j] + edge_score[ji]) for each edge j→i of `graph.edge_index`.

    The arguments are those of `gated_aggregate`. The result is (E, H), or (E,) for scores without heads. It
    has the dtype of `target_score`, is differentiable, and leaves out the edge's weight.

    >>> import torch
    >>> graph = Graph(torch.tensor([[1], [0]]), 2)
    >>> gate_coefficients(graph, torch.zeros(2), torch.zeros(2), gate="softmax").tolist()
    [0.5, 0.5, 1.0]
    """
    check_graph(graph)
    check_dense("target_score", target_score)
    check_floating("target_score", target_score)
    if target_score.dim() not in (1, 2):
        raise ValueError(f"target_score must have shape (m, H) or (m,), got {tuple(target_score.shape)}")
    check_device("target_score", target_score, graph.device)
    heads, dtype = target_score.shape[1:], target_score.dtype
    # No values say whether 16 bits are in use, so any score that has them may meet float32 ones.
    given = [score for score in (source_score, edge_score) if isinstance(score, Tensor)]
    narrow = [s for s in given if s.is_floating_point() and s.itemsize == 2 and dtype.itemsize == 4]
    like = narrow[0] if narrow else target_score
    scores = checked_scores(graph, like, heads, target_score, source_score, edge_score, gate, negative_slope)
    targets, sources, edges = scores
    gates = reference.gate_coefficients(
        graph.edge_index,
        as_columns(targets),
        as_columns(sources),
        None if edges is None else as_columns(edges),
        gate,
        negative_slope,
    )
    return (gates if heads else gates.squeeze(1)).to(dtype)
