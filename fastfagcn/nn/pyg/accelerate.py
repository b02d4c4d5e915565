"""Switching an existing PyG model to the fused layers."""

import warnings
from typing import TypeVar

import torch
from torch_geometric.nn import MessagePassing

from fastfagcn.nn.pyg.drop_in import DropIn
from fastfagcn.nn.pyg.fa_conv import FAConv

Model = TypeVar("Model", bound=torch.nn.Module)

_DROP_INS = {layer.pyg_class: layer for layer in (FAConv,)}


def accelerate(model: Model) -> Model:
    """Turn every `torch_geometric.nn.FAConv` in `model` into a `fastfagcn.FAConv`, and return the model.

    Each layer stays the same object, with its parameters, options, hooks and cached graph, so optimizers
    remain valid. An instance of a subclass, or one whose `forward` is replaced, is left alone with a warning.

    >>> import torch_geometric.nn as pyg
    >>> model = accelerate(torch.nn.ModuleList([pyg.FAConv(8), torch.nn.ReLU()]))
    >>> type(model[0]) is FAConv
    True
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules():
        if isinstance(module, tuple(_DROP_INS)) and not isinstance(module, DropIn):
            reason = _reason_to_leave(module)
            if reason is None:
                _convert(module)
            else:
                warnings.warn(f"{name or 'the model'} is left as it is, because {reason}", stacklevel=2)
    return model


def _reason_to_leave(layer: MessagePassing) -> str | None:
    if type(layer) not in _DROP_INS:
        return f"{type(layer).__name__} is a subclass of PyG's layer: derive it from fastfagcn's instead"
    if "forward" in vars(layer):
        return "its forward has been replaced: call accelerate before the tool that did so"
    return None


def _convert(layer: MessagePassing) -> None:
    layer.decomposed_layers = 1
    # That setter and explainers leave one of PyG's two `propagate` functions bound to the instance.
    bound = getattr(vars(layer).get("propagate"), "__func__", None)
    if bound in (MessagePassing.propagate, type(layer).propagate):
        del layer.propagate
    layer.__class__ = _DROP_INS[type(layer)]
