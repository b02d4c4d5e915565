"""Switching an existing PyG model to the fused layers."""

import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch_geometric.nn import MessagePassing

from fastfagcn.nn.pyg.appnp import APPNP
from fastfagcn.nn.pyg.drop_in import DropIn
from fastfagcn.nn.pyg.fa_conv import FAConv
from fastfagcn.nn.pyg.fusing import obstacle_to_fusing
from fastfagcn.nn.pyg.gat_conv import GATConv
from fastfagcn.nn.pyg.gcn_conv import GCNConv

Model = TypeVar("Model", bound=torch.nn.Module)

_DROP_INS = {layer.pyg_class: layer for layer in (APPNP, FAConv, GATConv, GCNConv)}


class Conversion(NamedTuple):
    """What `accelerate` did with one message-passing layer, and why."""

    name: str  # as in `named_modules`
    layer: torch.nn.Module
    converted: bool
    reason: str

    def __str__(self) -> str:
        action = "converted" if self.converted else "left"
        return f"{self.name or 'the model'} ({type(self.layer).__name__}): {action}; {self.reason}"


def accelerate(model: Model, *, report: Callable[[Conversion], object] | None = None) -> Model:
    """Turn PyG's `FAConv`, `GCNConv`, `GATConv` and `APPNP` in `model` into ours, and return the model.

    Each layer stays the same object, with its parameters, options, hooks and cached graph, so optimizers
    remain valid. An instance of a subclass, or one whose `forward` is replaced, is left alone with a warning.

    Args:
        report: called for each message-passing layer with a record of its `name`, the `layer`, whether it
            was `converted`, and the `reason`. Pass `print`, or a list's `append`.

    >>> import torch_geometric.nn as pyg
    >>> model = accelerate(torch.nn.ModuleList([pyg.GCNConv(8, 8), pyg.SAGEConv(8, 2)]), report=print)
    0 (GCNConv): converted; it runs on the fused kernels
    1 (SAGEConv): left; fastfagcn has no such layer
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if report is not None and not callable(report):
        raise TypeError(f"report must be a function such as print, got {type(report).__name__}")
    for name, module in model.named_modules():
        if isinstance(module, MessagePassing):
            conversion = _switch(name, module)
            if report is not None:
                report(conversion)
    return model


def _switch(name: str, layer: MessagePassing) -> Conversion:
    if isinstance(layer, DropIn):
        return Conversion(name, layer, False, f"it is fastfagcn's already, and {_how_it_runs(layer)}")
    if not issubclass(type(layer), tuple(_DROP_INS)):
        return Conversion(name, layer, False, "fastfagcn has no such layer")
    if (reason := _reason_to_leave(layer)) is not None:
        warnings.warn(f"{name or 'the model'} is left as it is, because {reason}", stacklevel=3)
        return Conversion(name, layer, False, reason)
    _convert(layer)
    return Conversion(name, layer, True, _how_it_runs(layer))


def _how_it_runs(layer: MessagePassing) -> str:
    obstacle = obstacle_to_fusing(layer, None)
    return "it runs on the fused kernels" if obstacle is None else f"it runs unfused, because {obstacle}"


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
