"""The gates of `gated_aggregate`, one for each edge and head."""

from torch import Tensor

from fastfagcn.checks import check_dense, check_device, check_floating
from fastfagcn.graph.graph import Graph
from fastfagcn.ops.gated_aggregate import as_columns, cast_scores, check_scores
from fastfagcn.ops.operands import check_graph
from fastfagcn.reference import gates as reference


def gate_coefficients(
    graph: Graph,
    target_score: Tensor | None,
    source_score: Tensor | None,
    *,
    gate: str = "tanh",
    edge_score: Tensor | None = None,
    negative_slope: float = 0.2,
) -> Tensor:
    """gate(target_score[i] + source_score[j] + edge_score[ji]) for each edge j→i of `graph.edge_index`.

    The arguments are those of `gated_aggregate`. The result is (E, H), or (E,) for scores without heads. It
    has the dtype of the first score that is given, is differentiable, and leaves out the edge's weight.

    >>> import torch
    >>> graph = Graph(torch.tensor([[1], [0]]), 2)
    >>> gate_coefficients(graph, torch.zeros(2), torch.zeros(2), gate="softmax").tolist()
    [0.5, 0.5, 1.0]
    """
    check_graph(graph)
    named = {"target_score": target_score, "source_score": source_score, "edge_score": edge_score}
    present = [(name, score) for name, score in named.items() if score is not None]
    if not present:
        raise ValueError("one of target_score, source_score and edge_score must be given, but all are None")
    name, first = present[0]
    check_dense(name, first)
    check_floating(name, first)
    if first.dim() not in (1, 2):
        raise ValueError(f"{name} must have shape (rows, H) or (rows,), got {tuple(first.shape)}")
    check_device(name, first, graph.device)
    heads, dtype = first.shape[1:], first.dtype
    # 16-bit scores may be mixed with float32 ones. `gated_aggregate` learns the 16-bit type from its values;
    # here it must come from any score that has it.
    given = [score for score in (source_score, edge_score) if isinstance(score, Tensor)]
    narrow = [s for s in given if s.is_floating_point() and s.itemsize == 2 and dtype.itemsize == 4]
    like = narrow[0] if narrow else first
    scores = cast_scores(graph, like, (target_score, source_score, edge_score), gate, negative_slope)
    check_scores(graph, like, heads, scores)
    targets, sources, edges = map(as_columns, scores)
    gates = reference.gate_coefficients(
        graph.edge_index, graph.num_targets, targets, sources, edges, gate, negative_slope
    )
    return (gates if heads else gates.squeeze(1)).to(dtype)
