"""`edge_attr`: its checks, and the rows that added loops get."""

import torch
from torch import Tensor
from torch_geometric.utils.loop import compute_loop_attr

from fastfagcn.checks import accumulator_dtype, check_dense, check_device
from fastfagcn.graph.weighting import append_loops
from fastfagcn.nn.pyg.conventions import Conventions
from fastfagcn.nn.pyg.features import broadcasts

FillValue = float | Tensor | str | None

_REDUCTIONS = ("add", "sum", "mean", "min", "max", "mul", "amin", "amax", "any")


def check_edge_attr(edge_attr: Tensor, count: int, device: torch.device, per: str = "edge") -> None:
    check_dense("edge_attr", edge_attr)
    if edge_attr.dim() == 0 or edge_attr.shape[0] != count:
        raise ValueError(
            f"edge_attr must have {count} rows, one per {per}, got shape {tuple(edge_attr.shape)}"
        )
    check_device("edge_attr", edge_attr, device)


def loop_attributes(
    index: Tensor, edge_attr: Tensor, fill_value: FillValue, conventions: Conventions
) -> Tensor:
    """A row for each added loop. A reduction runs over the edges that have the loop's node in row 1."""
    shape = (conventions.num_loops, *edge_attr.shape[1:])
    if isinstance(fill_value, str) and fill_value in _REDUCTIONS:
        # In bfloat16 even the count for a mean would stop at 256.
        dtype = accumulator_dtype(edge_attr.dtype) if edge_attr.is_floating_point() else edge_attr.dtype
        num_rows = conventions.num_nodes if conventions.reverse else conventions.num_receivers
        reduced = compute_loop_attr(index, edge_attr.to(dtype), num_rows, False, fill_value)
        return reduced[: conventions.num_loops].to(edge_attr.dtype)
    if isinstance(fill_value, Tensor):
        if not broadcasts(fill_value.shape, shape):
            raise ValueError(f"fill_value must broadcast to {shape}, got shape {tuple(fill_value.shape)}")
    elif not isinstance(fill_value, (int, float, type(None))):
        raise ValueError(f"fill_value must be a number, a tensor or one of {_REDUCTIONS}, got {fill_value!r}")
    return compute_loop_attr(index, edge_attr, conventions.num_loops, False, fill_value)


def with_loop_attributes(
    index: Tensor, edge_attr: Tensor, fill_value: FillValue, conventions: Conventions
) -> tuple[Tensor, Tensor]:
    """The edges and their attributes, with any loops replaced by new ones at the end."""
    kept = (index[0] != index[1]).nonzero().squeeze(1)
    index, edge_attr = index.index_select(1, kept), edge_attr.index_select(0, kept)
    of_loops = loop_attributes(index, edge_attr, fill_value, conventions)
    return append_loops(index, conventions.num_loops), torch.cat([edge_attr, of_loops])
