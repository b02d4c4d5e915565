"""The sparse ops on an explicit edge list. They hold E×F tensors, and sum in float32 or wider.

Features are (..., nodes, F), and a value for each edge is (..., E).
"""

from torch import Tensor

from fastfagcn.checks import accumulator_dtype


def _widened(x: Tensor) -> Tensor:
    return x.to(accumulator_dtype(x.dtype))


# Of torch's two ways to gather and to scatter, each device has one that adds in a fixed order.
def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    return x[..., index, :] if x.is_cuda else x.index_select(-2, index)


def scatter_rows(rows: Tensor, index: Tensor, count: int) -> Tensor:
    if not rows.is_cuda:
        return rows.new_zeros((*rows.shape[:-2], count, rows.shape[-1])).index_add(-2, index, rows)
    rows = rows.movedim(-2, 0)
    return rows.new_zeros((count, *rows.shape[1:])).index_put((index,), rows, accumulate=True).movedim(0, -2)


def spmm(x: Tensor, edge_index: Tensor, weights: Tensor, num_rows: int) -> Tensor:
    """out_i = Σ_{j→i} w x_j, in the accumulator's dtype."""
    return scatter_rows(
        weights.unsqueeze(-1) * gather_rows(_widened(x), edge_index[0]), edge_index[1], num_rows
    )


def edge_dot(left: Tensor, right: Tensor, edge_index: Tensor) -> Tensor:
    """left_i · right_j for each edge j→i."""
    return (gather_rows(_widened(left), edge_index[1]) * gather_rows(_widened(right), edge_index[0])).sum(-1)


def _node_scores(x: Tensor, gate: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each node's part of the gate's argument as a target, bias included, and as a source."""
    wide = _widened(x)
    # Not a matrix product, which autocast or TF32 would round.
    as_target, as_source = (wide * gate[0]).sum(-1, keepdim=True), (wide * gate[1]).sum(-1, keepdim=True)
    return as_target if bias is None else as_target + bias.reshape(()), as_source


def fa_coefficients(x: Tensor, edge_index: Tensor, gate: Tensor, bias: Tensor | None = None) -> Tensor:
    """tanh(gate[0] · x_i + gate[1] · x_j + bias) for each edge j→i."""
    as_target, as_source = _node_scores(x, gate, bias)
    return (gather_rows(as_target, edge_index[1]) + gather_rows(as_source, edge_index[0])).squeeze(-1).tanh()


def fa_aggregate(
    x: Tensor,
    edge_index: Tensor,
    weights: Tensor,
    num_targets: int,
    gate: Tensor,
    bias: Tensor | None = None,
    x0: Tensor | None = None,
    eps: float | Tensor = 0.0,
) -> Tensor:
    """out_i = eps · x0_i + Σ_{j→i} w tanh(gate[0] · x_i + gate[1] · x_j + bias) x_j."""
    wide = _widened(x)
    out = spmm(wide, edge_index, weights * fa_coefficients(wide, edge_index, gate, bias), num_targets)
    if x0 is not None:
        out = out + (eps.reshape(()) if isinstance(eps, Tensor) else eps) * _widened(x0)
    return out.to(x.dtype)
