"""Switching an existing PyG model to the fused layer."""

import warnings
from typing import TypeVar

import torch
from torch_geometric.nn import FAConv as PyGFAConv

from fastfagcn.nn.fa_conv import FAConv

Model = TypeVar("Model", bound=torch.nn.Module)


def accelerate(model: Model) -> Model:
    """Turn every `torch_geometric.nn.FAConv` in `model` into a `fastfagcn.FAConv`, and return the model.

    Each layer stays the same object, with its parameters, options and hooks, so optimizers remain valid.
    A layer with `cached=True` keeps the graph of its next call. Instances of a subclass are left alone,
    with a warning.

    >>> model = accelerate(torch.nn.ModuleList([PyGFAConv(8), torch.nn.ReLU()]))
    >>> type(model[0]) is FAConv
    True
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules():
        if type(module) is PyGFAConv:
            _convert(module)
        elif isinstance(module, PyGFAConv) and not isinstance(module, FAConv):
            warnings.warn(
                f"{name or 'the model'} is left as it is, because {type(module).__name__} is a subclass of "
                "PyG's FAConv: derive it from fastfagcn.FAConv instead",
                stacklevel=2,
            )
    return model


def _convert(conv: PyGFAConv) -> None:
    # Explaining leaves one of PyG's two `propagate` functions bound to the instance.
    if getattr(vars(conv).get("propagate"), "__func__", None) in (
        conv._orig_propagate.__func__,
        PyGFAConv.propagate,
    ):
        del conv.propagate
    conv.__class__ = FAConv
    conv._cached_edge_index = conv._cached_adj_t = conv._alpha = None
