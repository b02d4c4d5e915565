"""The sparse ops on an explicit edge list. They hold E×F tensors, and sum in float32 or wider."""

from torch import Tensor

from fastfagcn.checks import accumulator_dtype


def _widened(x: Tensor) -> Tensor:
    return x.to(accumulator_dtype(x.dtype))


# Of torch's two ways to gather and to scatter, each device has one that adds in a fixed order.
def _gather(x: Tensor, index: Tensor) -> Tensor:
    return x[index] if x.is_cuda else x.index_select(0, index)


def _scatter(rows: Tensor, index: Tensor, count: int) -> Tensor:
    zeros = rows.new_zeros((count, rows.shape[1]))
    return (
        zeros.index_put((index,), rows, accumulate=True) if rows.is_cuda else zeros.index_add(0, index, rows)
    )


def spmm(x: Tensor, edge_index: Tensor, weights: Tensor, num_rows: int) -> Tensor:
    """out_i = Σ_{j→i} w x_j, in the accumulator's dtype."""
    return _scatter(weights.unsqueeze(1) * _gather(_widened(x), edge_index[0]), edge_index[1], num_rows)


def edge_dot(left: Tensor, right: Tensor, edge_index: Tensor) -> Tensor:
    """left_i · right_j for each edge j→i."""
    return (_gather(_widened(left), edge_index[1]) * _gather(_widened(right), edge_index[0])).sum(1)


def node_scores(x: Tensor, gate: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each node's part of the gate's argument as a target, bias included, and as a source."""
    wide = _widened(x)
    # Not a matrix product, which autocast or TF32 would round.
    as_target, as_source = (wide * gate[0]).sum(1), (wide * gate[1]).sum(1)
    return as_target if bias is None else as_target + bias.reshape(()), as_source


def fa_coefficients(x: Tensor, edge_index: Tensor, gate: Tensor, bias: Tensor | None = None) -> Tensor:
    """tanh(gate[0] · x_i + gate[1] · x_j + bias) for each edge j→i."""
    as_target, as_source = node_scores(x, gate, bias)
    return (_gather(as_target, edge_index[1]) + _gather(as_source, edge_index[0])).tanh()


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
