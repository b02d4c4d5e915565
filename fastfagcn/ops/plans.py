"""An op checks and plans a call once for each signature, and every call then runs its plan.

A signature is read afresh on every call, from the very tensors that the kernel is about to get. A plan holds
only what follows from its signature: no tensor, graph, stream or number of threads. So none can be stale.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor

from fastfagcn._compat import (
    count_dispatch_modes,
    in_transform,
    is_batch_of_gradients,
    is_zero_without_memory,
)
from fastfagcn.kernels.layout import Layout
from fastfagcn.kernels.plan import Plan
from fastfagcn.ops.graph_handle import Handle

MOST_PLANS = 1024  # of about two kilobytes each
PLANS: dict[tuple[Any, ...], Any] = {}

_OPTION_TYPES = frozenset((type(None), int, float, bool, str))
# These readers run in C. A loop in Python would be felt by a call on a small graph.
_is_given = partial(is_not, None)
_form_of = attrgetter("__class__", "shape", "dtype", "device")
_of_tensor = attrgetter("__class__", "shape", "dtype", "device", "layout", "requires_grad")
_of_lists = attrgetter("rows", "columns", "edges", "is_local", "offsets.device")


def _signature_of(call: Sequence[Any]) -> tuple[Any, ...] | None:
    """The options of a call, and all about its tensors and its graph but their contents.

    There is none unless a kernel may read each tensor at its address. A subclass may only wrap its data.
    """
    signature = []
    for field in call:
        if (kind := type(field)) in _OPTION_TYPES:
            signature.append(field)
        elif (kind is Tensor and not is_zero_without_memory(field)) or kind is torch.nn.Parameter:
            signature.append(_of_tensor(field))
        elif isinstance(field, Layout):
            signature += _of_lists(field.incoming), field.target_scale is None
        elif kind is not Handle and isinstance(field, tuple) and (inner := _signature_of(field)):
            signature.append(inner)
        else:
            return None
    return tuple(signature)


def find_plan(call: Any, check: Callable[[Any], None], make_plan: Callable[[Any], Any]) -> Any:
    """The plan of a call, or None if the call is being watched or has no signature.

    `check` and `make_plan` run for a new signature only, so they must read nothing else of the call.
    """
    if torch.compiler.is_compiling() or count_dispatch_modes() or not (signature := _signature_of(call)):
        return None
    plan = PLANS.get(key := (make_plan, signature))
    if plan is None:
        check(call)
        if len(PLANS) >= MOST_PLANS:  # Starting again needs no lock, and the plans in use are soon back.
            PLANS.clear()
        plan = PLANS[key] = make_plan(call)
    return plan


def save_tensors(ctx: Any, plan: Plan | None, out: Tensor, tensors: Sequence[Tensor | None]) -> Tensor:
    """Keep `tensors` for `restore_tensors`, and return `out`.

    Calls that share a plan must have None in the same places.
    """
    ctx.save_for_backward(*tensors)
    if plan is None or (forms := plan.saved_forms) is None:
        forms = [*map(_form_of, filter(_is_given, (out, *tensors)))]
        if plan is not None:
            plan.saved_forms = forms
    ctx.plan, ctx.forms = plan, forms
    return out


def restore_tensors(ctx: Any, grad: Tensor) -> tuple[Any, Plan | None]:
    """The saved tensors, and the forward pass's plan if the backward pass need do no more than run it."""
    saved = ctx.saved_tensors
    forms = [*map(_form_of, filter(_is_given, (grad, *saved)))]
    is_watched = torch.is_grad_enabled() or torch.compiler.is_compiling() or count_dispatch_modes()
    if ctx.plan and not is_watched and forms == ctx.forms:
        return saved, ctx.plan if kernels_can_take(grad) and not is_zero_without_memory(grad) else None
    # Assigning to `.data`, as `Module.to` does, escapes autograd's check for edits, and kernels trust sizes.
    # A hook may change a tensor's class, which only decides the route.
    if any(now[1:] != before[1:] for now, before in zip(forms[1:], ctx.forms[1:], strict=True)):
        raise RuntimeError("a saved tensor has changed its shape, dtype or device since the forward pass")
    return saved, None


def kernels_can_take(grad: Tensor) -> bool:
    """Whether a backward pass is outside any transform, and `grad` is not a whole batch of gradients."""
    return not (in_transform() or is_batch_of_gradients(grad))
