"""Lists of nodes in the form that the native sampler reads."""

import torch
from torch import Tensor

from fastfagcn.checks import check_dense
from fastfagcn.sampling.scratch import HOST


def check_ids(name: str, ids: Tensor, num_nodes: int) -> None:
    if ids.numel():
        lowest, highest = map(int, ids.aminmax())
        if lowest < 0 or highest >= num_nodes:
            value = lowest if lowest < 0 else highest
            raise IndexError(f"{name} holds {value}, which is out of range for {num_nodes} nodes")


def checked_ids(name: str, ids: Tensor, num_nodes: int) -> Tensor:
    """A private int32 copy on the host, which native code may trust."""
    check_ids(name, ids, num_nodes)
    return torch.empty(ids.shape, dtype=torch.int32, device=HOST).copy_(ids)  # `to` would keep PyG's `Index`


def checked_nodes(name: str, nodes: Tensor, num_nodes: int) -> Tensor:
    """Like `checked_ids`, for a list of nodes or a mask over all of them."""
    check_dense(name, nodes)
    if nodes.dtype not in (torch.int64, torch.int32, torch.bool):
        raise TypeError(f"{name} must be int64, int32 or a bool mask, got {nodes.dtype}")
    is_mask = nodes.dtype is torch.bool
    if nodes.dim() != 1 or (is_mask and len(nodes) != num_nodes):
        raise ValueError(
            f"{name} must have shape ({num_nodes if is_mask else 'k'},), got {tuple(nodes.shape)}"
        )
    return checked_ids(name, nodes.nonzero().squeeze(1) if is_mask else nodes, num_nodes)


def running_total(counts: Tensor) -> Tensor:
    """int64 sums of the first 0, 1, ..., len(counts) counts."""
    totals = counts.new_zeros(len(counts) + 1, dtype=torch.int64)
    totals[1:] = counts
    return totals.cumsum_(0)
