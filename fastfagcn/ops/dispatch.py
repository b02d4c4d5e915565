"""How a call of an op reaches its kernel. There are three routes.

- Usually the kernel is called directly, inside the op's `autograd.Function`.
- While something traces or watches the call, it goes through a registered op, which costs several times as
  much Python. That op saves and differentiates with the same Function's methods.
- Transforms that follow only torch's own operations get the op's reference.
"""

from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any, TypeVar, get_args, get_type_hints

import torch
from torch import Tensor

from fastfagcn._compat import (
    apply_outside_transforms,
    can_read_named_tuples,
    count_dispatch_modes,
    in_transform,
)
from fastfagcn.checks import PLAIN_TYPES
from fastfagcn.kernels.layout import Layout
from fastfagcn.kernels.plan import Plan
from fastfagcn.ops.graph_handle import Handle, find_graph
from fastfagcn.ops.plans import find_plan
from fastfagcn.ops.records import flatten, has_handle, leaves_of, schema_of, unflatten

Call = TypeVar("Call", bound=Any)  # a NamedTuple of arguments
Gradients = tuple[Tensor | None, ...]

# For each registered op, by name, a function of the same arguments that takes the direct route. A traced
# program that is run as Python, and not compiled, can use it.
DIRECT_ROUTES: dict[str, Callable[..., Any]] = {"find_graph": find_graph}


def define_op(
    name: str,
    compute: Callable[[Call, Any], Any],
    fake: Callable[[Call], Any],
    check: Callable[[Call], None] = lambda _: None,
    make_plan: Callable[[Call], Any] = lambda _: True,
    function: Any = None,
    reference: Callable[[Call], Tensor] | None = None,
) -> Callable[..., Any]:
    """The function that sends a call down its route. Given a plan as well, it simply runs that.

    Args:
        compute: from a call and its plan to a tensor, or a tuple of tensors. Its annotations become the
            registered op's schema.
        fake: the results of `compute`, without their values.
        check: raises an error for a call that the kernel cannot take. It comes first on every route.
        make_plan: from a checked call to its plan. An op without a graph has nothing to plan.
        function: the `autograd.Function` of an op that has gradients. Its `forward` takes the first fields of
            the call, which are the tensors that can be trained, and then the call and its plan. Its `save`
            keeps what its `backward` needs. Of several results, the caller gets only the first.
        reference: the op in plain torch. It also serves calls whose `backend` is "reference".
    """
    call_type, _, results_type = get_type_hints(compute).values()
    has_graph = leaves_of(call_type, Layout) != leaves_of(call_type, Handle)
    keeps_results = function is not None and results_type is not Tensor
    if function is not None:
        apply, num_trained = (
            apply_outside_transforms(function),
            len(signature(function.forward).parameters) - 3,
        )

    def run(call: Any, plan: Plan | None = None) -> Any:
        if plan is not None:
            return compute(call, plan)
        if reference is not None and (in_transform() or (has_graph and call.backend == "reference")):
            check(call)
            return reference(call)
        plan = find_plan(call, check, make_plan)
        if plan is None:
            if can_read_named_tuples():  # If not, the registered op still checks the call as it runs.
                check(call)
            results = (by_handle if has_handle(call) else registered)(*flatten(call))
        elif function is not None and needs_gradient(*(trained := call[:num_trained])):
            return apply(*trained, call, plan)
        else:
            results = compute(call, plan)
        return results[0] if keeps_results else results

    def register(name: str, graph_type: type, *tags: torch.Tag) -> Any:
        """The op for `torch.ops.fastfagcn`, whose graph arrives as the fields of a `graph_type`."""
        count = len(leaves_of(call_type, graph_type))

        def kernel(*arguments: Any) -> Any:
            call = unflatten(call_type, graph_type, iter(arguments), resolve=True)
            if (plan := find_plan(call, check, make_plan)) is None:
                check(call)  # A traced program can be run on other tensors than it was traced with.
            return compute(call, plan or make_plan(call))

        def direct(*arguments: Any) -> Any:
            out = run(unflatten(call_type, graph_type, iter(arguments), resolve=True))
            return (out, *[None] * len(get_args(results_type))) if keeps_results else out

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            if keeps_results:
                ctx.mark_non_differentiable(*[kept for kept in output[1:] if kept is not None])
            function.save(ctx, unflatten(call_type, graph_type, iter(inputs)), None, output)

        def backward(ctx: Any, grad: Tensor, *_: Tensor) -> Gradients:
            return (*function.backward(ctx, grad), *[None] * count)[:count]

        DIRECT_ROUTES[name] = direct
        schema = schema_of(call_type, graph_type, results_type)
        op = torch.library.custom_op(f"fastfagcn::{name}", kernel, mutates_args=(), schema=schema, tags=tags)
        op.register_fake(lambda *arguments: fake(unflatten(call_type, graph_type, iter(arguments))))
        if function is not None:
            op.register_autograd(backward, setup_context=setup_context)
        return op

    registered = register(name, Layout)
    # A replayed CUDA graph would skip a handle's look-up, and go on using the first edges that it saw.
    by_handle = register(f"{name}_by_handle", Handle, torch.Tag.cudagraph_unsafe) if has_graph else registered
    return run


def is_traced(x: Tensor) -> bool:
    """Whether `x` may have no data, or a dispatch mode wants to see each op."""
    return torch.compiler.is_compiling() or type(x) not in PLAIN_TYPES or count_dispatch_modes() > 0


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def differentiate(
    reference: Callable[[Any], Tensor], call: Any, needs: Sequence[bool], grad: Tensor
) -> Gradients:
    """The gradients of `reference(call)`, which can be differentiated again, and batched.

    `call` is a NamedTuple or a list, and `needs` says which of its first fields want one.
    """
    create_graph, fields = torch.is_grad_enabled(), list(call)
    places = [place for place, is_needed in enumerate(needs) if is_needed]
    with torch.enable_grad():
        for place in places:  # Aliases give partial derivatives, even if one field was made from another.
            fields[place] = fields[place].view_as(fields[place])
        out = reference(fields if isinstance(call, list) else call._make(fields))
    found = iter(
        torch.autograd.grad(out, [fields[place] for place in places], grad, create_graph=create_graph)
    )
    return tuple(next(found) if is_needed else None for is_needed in needs)
