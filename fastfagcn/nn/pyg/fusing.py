"""Whether a call can use the fused kernels, and if not, why.

The kernels call neither PyG's steps of message passing nor the submodules that they stand in for. So a call
is fused only while all of these are exactly as PyG wrote them.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter, UninitializedParameter
from torch_geometric.nn import Linear, MessagePassing, SumAggregation

from fastfagcn import _compat
from fastfagcn.checks import MAX_WIDTH
from fastfagcn.kernels.backends import choose_backend


class Path(NamedTuple):
    """How a call is computed. Unfused, it stores one row of features per edge, as PyG does."""

    fused: bool
    reason: str


def stock_methods(cls: type, names: Iterable[str]) -> dict[str, Any]:
    """The methods of these names as PyG or `_compat` wrote them, or None for one that is patched already."""
    methods = {}
    for name in names:
        home = getattr(getattr(cls, name), "__globals__", {}).get("__name__", "")
        methods[name] = (
            getattr(cls, name) if home.startswith(("torch_geometric.", _compat.__name__)) else None
        )
    return methods


_STOCK_MODULES = {
    Linear: stock_methods(Linear, ["forward"]),
    SumAggregation: stock_methods(SumAggregation, ["__call__", "forward", "reduce"]),
}
_PLAIN_WEIGHTS = (Parameter, Tensor, UninitializedParameter, *_compat.TRACING_TENSORS)


def obstacle_to_fusing(layer: MessagePassing, x: Tensor | None) -> str | None:
    """What the kernels would ignore, or cannot do in a call that gathers `x`."""
    if layer.explain:
        return "an explainer masks the messages"
    for hooks in _compat.MESSAGE_PASSING_HOOKS:
        if getattr(layer, hooks):
            return "a step of message passing has a hook"
    if overrides_a_step(layer):
        return "a step of message passing is overridden"
    changed = first_changed_module(layer, layer.fused_modules)
    if changed == "aggr_module" and type(layer.aggr_module) is not SumAggregation:
        return f"aggr={layer.aggr!r} is not a plain sum"
    if changed is not None:
        return f"{changed} is replaced, patched or hooked"
    if x is None:
        return None
    if _compat.in_transform():
        return "torch.func, forward-mode AD, torch.jit.trace and ONNX need plain torch operations"
    backend = layer.backend or ("cpu" if x.is_cpu else choose_backend(None, x.device))
    if backend == "reference":
        return f"no kernel is available or selected for device {x.device.type!r}"
    if x.shape[-1] > MAX_WIDTH:
        return f"the kernels take at most {MAX_WIDTH} channels"
    return None


def overrides_a_step(layer: MessagePassing) -> bool:
    """Whether a subclass, a patch or an assignment to the instance has replaced part of message passing."""
    for name, method in type(layer).stock_steps.items():
        if name in layer.__dict__ or getattr(type(layer), name) is not method:
            return True
    return False


def first_changed_module(layer: MessagePassing, names: tuple[str, ...]) -> str | None:
    """The first of these submodules whose call may be more than a plain sum, or a product with its weight."""
    for name in names:
        module = getattr(layer, _compat.SUBMODULES).get(name)
        cls = type(module)
        if cls not in _STOCK_MODULES or any(_compat.GLOBAL_CALL_HOOKS):
            return name
        for method_name, method in _STOCK_MODULES[cls].items():
            if method_name in module.__dict__ or getattr(cls, method_name) is not method:
                return name
        for wrapper in _compat.CALL_WRAPPERS:
            if getattr(module, wrapper):
                return name
        own_hooks = 0
        if cls is Linear:
            parameters = getattr(module, _compat.PARAMETERS)
            weight = module.__dict__.get("weight", parameters.get("weight"))
            has_bias = "bias" not in parameters or parameters["bias"] is not None
            if type(weight) not in _PLAIN_WEIGHTS or has_bias or "__call__" in cls.__dict__:
                return name
            if type(weight) is UninitializedParameter:
                own_hooks = 1  # it makes the weight at the first call
            elif weight.layout is not torch.strided:
                return name
        if len(getattr(module, _compat.FORWARD_PRE_HOOKS)) > own_hooks:
            return name
    return None
