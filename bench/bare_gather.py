"""The least that any layer must do: read the row of each edge's source, and write one row for each node."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


def bare_gather(sources: Tensor, x: Tensor) -> Callable[[], Tensor]:
    """The edges are dealt out in equal runs, whatever their targets, so that no hub holds up the rest."""
    x = x.detach()
    run = -(-len(sources) // len(x))
    if x.is_cuda:
        from .bare_gather_triton import sum_runs

        return lambda: sum_runs(x, sources, run)
    offsets = (torch.arange(len(x) + 1) * run).clamp_(max=len(sources)).int()
    return lambda: embedding_bag(sources, x, offsets, mode="sum", include_last_offset=True)
