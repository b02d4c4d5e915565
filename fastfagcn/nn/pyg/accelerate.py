"""Switching an existing model to the fused kernels."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch_geometric.nn import MessagePassing

from fastfagcn.nn.pyg.appnp import APPNP
from fastfagcn.nn.pyg.drop_in import DropIn
from fastfagcn.nn.pyg.fa_conv import FAConv
from fastfagcn.nn.pyg.fusing import obstacle_to_fusing
from fastfagcn.nn.pyg.gat_conv import GATConv
from fastfagcn.nn.pyg.gcn_conv import GCNConv
from fastfagcn.rewriting.findings import Conversion, Findings
from fastfagcn.rewriting.methods import route_methods

Model = TypeVar("Model", bound=torch.nn.Module)

_DROP_INS = {layer.pyg_class: layer for layer in (APPNP, FAConv, GATConv, GCNConv)}
# A model that is used only through methods such as `encode` and `decode` may need a few to reach a gather.
_CALLS_BEFORE_WARNING = 4


def accelerate(model: Model, *, report: Callable[[Conversion], object] | None = None) -> Model:
    """Make `model` run on the fused kernels, in place, and return it.

    PyG's `FAConv`, `GCNConv`, `GATConv` and `APPNP` become ours. All other code is traced when it is first
    called, and its gathers, sums, sparse products and dropout are rewritten. Modules and parameters stay the
    same objects, so optimizers and hooks remain valid. If nothing is fused, the first call warns of it.

    Args:
        report: called once with each finding: now for each message-passing layer, and later for each line of
            code as it first runs. A record has the module's `name`, the `layer`, whether it was `converted`,
            the `reason` and the `line`. Pass `print`, or a list's `append`.

    >>> import torch_geometric.nn as pyg
    >>> model = accelerate(torch.nn.ModuleList([pyg.GCNConv(8, 8), pyg.SAGEConv(8, 2)]), report=print)
    0 (GCNConv): converted; it runs on the fused kernels
    1 (SAGEConv): left; its code is rewritten when it is first called
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if report is not None and not callable(report):
        raise TypeError(f"report must be a function such as print, got {type(report).__name__}")
    findings, is_routed = Findings(report), False
    for name, module in model.named_modules():
        if isinstance(module, MessagePassing):
            findings.add(_switch(name, module))
        is_routed |= route_methods(module, name, findings, is_model=module is model)
    # A model with one of this package's layers runs on the kernels already, and needs no warning.
    if not any(
        kind.__module__.startswith("fastfagcn.") for part in model.modules() for kind in type(part).mro()
    ):
        findings.calls_until_warning = _CALLS_BEFORE_WARNING
        if not is_routed:
            warnings.warn("fastfagcn.accelerate found no code to fuse in this model", stacklevel=2)
    return model


def _switch(name: str, layer: MessagePassing) -> Conversion:
    if isinstance(layer, DropIn):
        return Conversion(name, layer, False, f"it is fastfagcn's already, and {_how_it_runs(layer)}")
    if type(layer) not in _DROP_INS:
        return Conversion(name, layer, False, "its code is rewritten when it is first called")
    if "forward" in vars(layer):
        reason = "its forward has been replaced: call accelerate before the tool that did so"
        warnings.warn(f"{name or 'the model'} is left as it is, because {reason}", stacklevel=3)
        return Conversion(name, layer, False, reason)
    _convert(layer)
    return Conversion(name, layer, True, _how_it_runs(layer))


def _how_it_runs(layer: MessagePassing) -> str:
    obstacle = obstacle_to_fusing(layer, None)
    return "it runs on the fused kernels" if obstacle is None else f"it runs unfused, because {obstacle}"


def _convert(layer: MessagePassing) -> None:
    layer.decomposed_layers = 1
    # Setting `decomposed_layers`, or explaining the layer, binds one of PyG's two `propagate` functions to
    # the instance. There it would hide ours.
    bound = getattr(vars(layer).get("propagate"), "__func__", None)
    if bound in (MessagePassing.propagate, type(layer).propagate):
        del layer.propagate
    layer.__class__ = _DROP_INS[type(layer)]
