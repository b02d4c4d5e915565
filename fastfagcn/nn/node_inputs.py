"""What a model may read about a node beside its features: its degree, and its label if that is known."""

from typing import Any

import torch
from torch import Tensor

from fastfagcn.checks import check_vector
from fastfagcn.nn.features import SparseFeatures

HIDDEN = -1


def embed_nodes(
    model: Any, x: Tensor | SparseFeatures, degrees: Tensor | None, labels: Tensor | None
) -> Tensor:
    """The model's first step. One that sets `reads_degrees` has `embed(x, degrees, labels)`."""
    return model.embed(x, degrees, labels) if getattr(model, "reads_degrees", False) else model.embed(x)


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
