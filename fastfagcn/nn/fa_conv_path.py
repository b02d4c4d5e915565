"""Whether a call of `FAConv` can use the fused kernels, and if not, why."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import FAConv as PyGFAConv
from torch_geometric.nn import Linear, MessagePassing, SumAggregation

from fastfagcn._compat import in_transform
from fastfagcn.kernels.backends import choose_backend


class Path(NamedTuple):
    """How a call is computed. Unfused, it stores one row of features per edge, as PyG does."""

    fused: bool
    reason: str


def obstacle_to_fusing(conv: PyGFAConv, x: Tensor) -> str | None:
    """What the kernels would ignore or cannot do. This runs on every call, so it avoids loops."""
    if conv._explain:
        return "an explainer masks the messages"
    if (
        conv._propagate_forward_pre_hooks
        or conv._propagate_forward_hooks
        or conv._message_forward_pre_hooks
        or conv._message_forward_hooks
        or conv._aggregate_forward_pre_hooks
        or conv._aggregate_forward_hooks
    ):
        return "a propagate, message or aggregate hook is registered"
    if overrides_a_step(conv):
        return "message, aggregate, message_and_aggregate, update or propagate is overridden"
    modules = conv._modules
    aggregation = modules.get("aggr_module")
    if type(aggregation) is not SumAggregation or _has_hooks(aggregation):
        return f"aggr={conv.aggr!r} is not a plain sum"
    if not (_is_plain_linear(modules["att_l"]) and _is_plain_linear(modules["att_r"])):
        return "att_l or att_r is replaced, parametrised or hooked"
    if in_transform():
        return "torch.func, forward-mode AD and torch.jit.trace need plain torch operations"
    if choose_backend(conv.backend, x.device) == "reference":
        return f"no kernel is available or selected for device {x.device.type!r}"
    return None


def overrides_a_step(conv: PyGFAConv) -> bool:
    """Whether a subclass, or an assignment to the instance, has replaced part of message passing."""
    cls, assigned = type(conv), conv.__dict__
    return (
        cls.message is not PyGFAConv.message
        or cls.aggregate is not MessagePassing.aggregate
        or cls.update is not MessagePassing.update
        or cls.propagate is not MessagePassing.propagate
        or "message" in assigned
        or "aggregate" in assigned
        or "update" in assigned
        or "propagate" in assigned
        or conv.fuse
    )


def _has_hooks(module: torch.nn.Module, own_pre_hooks: int = 0) -> bool:
    return len(module._forward_pre_hooks) > own_pre_hooks or bool(
        module._forward_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def _is_plain_linear(module: torch.nn.Module) -> bool:
    # A lazy layer has one hook of its own until its first call.
    return (
        type(module) is Linear
        and module._parameters.get("bias", False) is None
        and not _has_hooks(module, "_hook" in module.__dict__)
    )
