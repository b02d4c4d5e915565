"""What a model may read about a node beside its features: its degree, and its label if that is known."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastfagcn.checks import check_vector
from fastfagcn.nn.features import SparseFeatures

HIDDEN = -1
_LEAST_BLOCK_NODES = 256


def embed_nodes(
    model: Any, x: Tensor | SparseFeatures, degrees: Tensor | None, labels: Tensor | None
) -> Tensor:
    """The model's first step. One that sets `reads_degrees` has `embed(x, degrees, labels)`."""
    return model.embed(x, degrees, labels) if getattr(model, "reads_degrees", False) else model.embed(x)


def embed_labels(labels: Tensor, rows: Tensor) -> Tensor:
    """For each node, the row of its class, or zeros if its label is hidden. The gradient repeats exactly."""
    places, table = labels - HIDDEN, F.pad(rows, (0, 0, 1, 0))
    if not table.is_cuda:
        return F.embedding(places, table, padding_idx=0)
    # On a GPU, the gradient of `F.embedding` is added up by atomics, in an order that changes between runs.
    # That of indexing has a fixed order, but it adds all uses of one row one after another. So each block of
    # nodes reads its own view of the table, and the blocks' gradients are summed afterwards. A block has at
    # least as many nodes as the table has rows, so together those gradients are about as large as the result.
    size = max(len(table), _LEAST_BLOCK_NODES)
    blocks = torch.arange(len(labels), device=labels.device) // size
    return table.expand(len(labels) // size + 1, -1, -1)[blocks, places]


def check_labels(model: Any, labels: Tensor, num_nodes: int, device: torch.device) -> None:
    """The values are checked only on the CPU, since reading them would make a GPU wait."""
    if not getattr(model, "label_input", False):
        raise ValueError("labels need a model that reads them, such as ResidualFAGCN(..., label_input=True)")
    check_vector("labels", labels, num_nodes, device, "node")
    if labels.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"labels must be int64 or int32, got {labels.dtype}")
    is_readable = labels.is_cpu and num_nodes and not torch.compiler.is_compiling()
    if is_readable and not HIDDEN <= labels.min() <= labels.max() < model.out_channels:
        raise ValueError(f"labels must be classes from 0 to {model.out_channels - 1}, or -1 for a hidden one")
