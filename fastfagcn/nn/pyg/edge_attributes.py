"""`edge_attr`: its checks, and the rows that added loops get."""

import torch
from torch import Tensor
from torch_geometric.utils.loop import compute_loop_attr

from fastfagcn.checks import check_dense, check_device
from fastfagcn.nn.pyg.features import broadcasts

FillValue = float | Tensor | str | None

_REDUCTIONS = ("add", "sum", "mean", "min", "max", "mul", "amin", "amax", "any")


def check_edge_attr(edge_attr: Tensor, count: int, device: torch.device, per: str = "edge") -> None:
    check_dense("edge_attr", edge_attr)
    if edge_attr.dim() == 0 or edge_attr.shape[0] != count:
        raise ValueError(f"edge_attr must have {count} rows, one per {per}, got {tuple(edge_attr.shape)}")
    check_device("edge_attr", edge_attr, device)


def with_loop_attributes(
    index: Tensor, edge_attr: Tensor, fill_value: FillValue, num_loops: int, num_ends: int
) -> Tensor:
    """`edge_attr`, and then a row for each added loop.

    A reduction runs over the edges that have the loop's node in row 1, which names `num_ends` nodes. As in
    PyG, a mean of integers is not rounded, and so turns them all into floating point.
    """
    shape = (num_loops, *edge_attr.shape[1:])
    if isinstance(fill_value, str) and fill_value in _REDUCTIONS:
        # In bfloat16 even the count for a mean would stop at 256.
        is_narrow = edge_attr.is_floating_point() and edge_attr.itemsize < 4
        wide = edge_attr.float() if is_narrow else edge_attr
        rows = compute_loop_attr(index, wide, num_ends, False, fill_value)[:num_loops]
        return torch.cat([edge_attr, rows.to(edge_attr.dtype) if is_narrow else rows])
    if isinstance(fill_value, Tensor):
        if not broadcasts(fill_value.shape, shape):
            raise ValueError(f"fill_value must broadcast to {shape}, got shape {tuple(fill_value.shape)}")
    elif not isinstance(fill_value, (int, float, type(None))):
        raise ValueError(f"fill_value must be a number, a tensor or one of {_REDUCTIONS}, got {fill_value!r}")
    return torch.cat([edge_attr, compute_loop_attr(index, edge_attr, num_loops, False, fill_value)])
