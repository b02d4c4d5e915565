"""An op checks and plans a call once for each signature, and every call then runs its plan.

A signature is read afresh on every call, from the very tensors that the kernel is about to get. A plan holds
only what follows from its signature: no tensor, graph, stream or number of threads. So none can be stale.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fastfagcn._compat import count_dispatch_modes, is_zero_without_memory
from fastfagcn.kernels.layout import Layout
from fastfagcn.kernels.plan import Plan
from fastfagcn.ops.graph_handle import Handle

MOST_PLANS = 1024  # of a few kilobytes each
PLANS: dict[tuple[Any, ...], Plan] = {}

_OPTION_TYPES = frozenset((type(None), int, float, bool, str))
_of_tensor = attrgetter("shape", "dtype", "device", "layout")
_of_lists = attrgetter("rows", "columns", "edges", "is_local", "offsets.device")


def signature_of(call: Sequence[Any]) -> tuple[Any, ...] | None:
    """The options of a call, and all about its tensors and its graph but their contents.

    There is none unless a kernel may read each tensor at its address. A subclass may only wrap its data.
    """
    signature = []
    for field in call:
        if (kind := type(field)) in _OPTION_TYPES:
            signature.append(field)
        elif (kind is Tensor and not is_zero_without_memory(field)) or kind is torch.nn.Parameter:
            signature.append(_of_tensor(field))
        elif kind is Layout:
            signature += _of_lists(field.incoming), field.target_scale is None
        elif kind is not Handle and isinstance(field, tuple) and (inner := signature_of(field)):
            signature.append(inner)
        else:
            return None
    return tuple(signature)


def find_plan(call: Any, check: Callable[[Any], None], make_plan: Callable[[Any], Plan]) -> Any:
    """The plan of a call, or None if the call is being watched or has no signature.

    `check` and `make_plan` run for a new signature only, so they must read nothing else of the call.
    """
    if torch.compiler.is_compiling() or count_dispatch_modes() or not (signature := signature_of(call)):
        return None
    plan = PLANS.get(key := (make_plan, signature))
    if plan is None:
        check(call)
        if len(PLANS) >= MOST_PLANS:  # Starting again needs no lock, and the plans in use are soon back.
            PLANS.clear()
        plan = PLANS[key] = make_plan(call)
    return plan


def save_with_plan(ctx: Any, plan: Plan | None, out: Tensor, *tensors: Tensor | None) -> None:
    """`ctx.save_for_backward(*tensors)`, in a way that lets `find_backward_plan` spare the checks."""
    ctx.save_for_backward(*tensors)
    ctx.plan = plan
    if plan is not None and plan.saved is None:
        plan.saved = signature_of((out, *tensors))


def find_backward_plan(
    ctx: Any, grad: Tensor, saved: Sequence[Any], step: Any, make_plan: Callable[[Any], Plan]
) -> Plan | None:
    """The plan of the backward `step`, if its tensors are like those that the forward pass checked.

    They need not be: a hook or an assignment to `.data` can change them unseen by autograd.
    """
    forward = ctx.plan
    is_watched = forward is None or torch.compiler.is_compiling() or count_dispatch_modes()
    if is_watched or signature_of((grad, *saved)) != forward.saved:
        return None
    plan = forward.backward.get(key := (make_plan, ctx.needs_input_grad))
    if plan is None:
        plan = forward.backward[key] = make_plan(step)
    return plan
