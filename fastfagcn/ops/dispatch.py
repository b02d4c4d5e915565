"""How a call of an op reaches its kernel. `define_op` makes all three routes from one description.

- Usually the kernel is called directly, inside an `autograd.Function`.
- While something traces or watches the call, it goes through a registered op, which costs three times as
  much Python.
- Transforms that follow only torch's own operations get the op's reference.
"""

from collections.abc import Callable, Collection
from itertools import compress, takewhile
from types import NoneType
from typing import Any, Generic, NamedTuple, TypeVar, get_type_hints

import torch
from torch import Tensor

from fastfagcn._compat import (
    apply_outside_transforms,
    count_dispatch_modes,
    in_transform,
    is_batch_of_gradients,
    is_zero_without_memory,
)
from fastfagcn.checks import PLAIN_TYPES
from fastfagcn.kernels.layout import Layout
from fastfagcn.ops.graph_handle import Handle
from fastfagcn.ops.records import flatten, is_record, leaves_of, schema_of, unflatten
from fastfagcn.ops.saving import TENSOR_TYPES, Saving

Call = TypeVar("Call", bound=Any)  # a NamedTuple of arguments
Gradients = dict[str, Tensor | None]  # by the name of the argument

_HARMLESS_TYPES = frozenset((NoneType, torch.nn.Parameter, Layout, float, int, bool, str))


class Backward(NamedTuple, Generic[Call]):
    """What an op's backward function is given."""

    call: Call
    results: Any  # of the forward pass, if there are several
    grad: Tensor
    needs: Collection[str]  # the arguments that want a gradient


def define_op(
    name: str,
    forward: Callable[[Call], Any],
    *,
    fake: Callable[[Call], Any],
    reference: Callable[[Call], Tensor] | None = None,
    backward: Callable[[Backward[Call]], Gradients] | None = None,
    unread: Callable[[Call], Collection[str]] = lambda _: (),
    check: Callable[[Call], None] | None = None,
) -> Callable[[Call], Any]:
    """The function that runs an op. The annotations of `forward` give the registered op's schema.

    Args:
        forward: from a NamedTuple of checked arguments to a tensor, or to a NamedTuple of tensors. If the op
            has a `backward`, its caller gets only `out`, the first of these, and the call must begin with the
            tensors that can take a gradient.
        fake: the results of `forward`, without their values.
        reference: the op in plain torch. It also serves calls whose `backend` is "reference".
        unread: the arguments and results that `backward` will not read. They reach it as None.
        check: raises an error for a call that the kernel cannot take. Only the registered op runs it, as a
            traced program can be replayed on other tensors than the public function saw.
    """
    op = _Op(forward, fake, backward, unread, check)
    registered = op.register(name, Layout)
    # A replayed CUDA graph would skip a handle's look-up, and go on using the first edges that it saw.
    by_handle = (
        op.register(f"{name}_by_handle", Handle, torch.Tag.cudagraph_unsafe) if op.has_graph else registered
    )
    with_autograd, has_backend = op.eager_function(name), "backend" in op.call_type._fields
    num_inputs = len(op.inputs)

    def run(call: Any) -> Any:
        if reference is not None and (in_transform() or (has_backend and call.backend == "reference")):
            return reference(call)
        if torch.compiler.is_compiling() or count_dispatch_modes() or not _is_addressable(call):
            arguments = flatten(call)
            results = (by_handle if _has_handle(call) else registered)(*arguments)
            results = results if isinstance(results, Tensor) else op.results_type(*results)
            if backward is None:
                return results
        elif backward is None:
            return forward(call)
        elif torch.is_grad_enabled():
            return with_autograd(call, *call[:num_inputs])
        else:
            results = forward(call)
        return results if isinstance(results, Tensor) else results.out

    return run


class _Op:
    """An op's functions, adapted to torch's two ways of defining one."""

    def __init__(self, forward: Any, fake: Any, backward: Any, unread: Any, check: Any) -> None:
        self.forward, self.fake, self.backward, self.check = forward, fake, backward, check
        self.saving = Saving(forward, unread)
        self.call_type, self.results_type = self.saving.call_type, self.saving.results_type
        kinds = get_type_hints(self.call_type)
        self.inputs = list(takewhile(lambda name: kinds[name] in TENSOR_TYPES, kinds))
        self.has_graph = leaves_of(self.call_type, Layout) != leaves_of(self.call_type, Handle)

    def wire_backward(self, names: list[str]) -> Callable[..., tuple[Tensor | None, ...]]:
        """Torch's form of the backward function, for arguments of these names."""

        def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
            call, results = self.saving.join(ctx.saved_tensors, ctx.note)
            needs = list(compress(names, ctx.needs_input_grad))
            return tuple(map(self.backward(Backward(call, results, grad, needs)).get, names))

        return backward

    def eager_function(self, name: str) -> Callable[..., Tensor]:
        """It takes the call, and then its `inputs` again, as autograd looks into no tuple."""

        def forward(ctx: Any, call: Any, *_: Tensor | None) -> Tensor:
            results = self.forward(call)
            tensors, ctx.note = self.saving.part(call, results)
            ctx.save_for_backward(*tensors)
            return results if self.results_type is Tensor else results.out

        backward = self.wire_backward(["call", *self.inputs])
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(name, (torch.autograd.Function,), methods)
        return apply_outside_transforms(function)

    def register(self, name: str, graph_type: type, *tags: torch.Tag) -> Any:
        """The op for `torch.ops.fastfagcn`, whose graph arrives as the fields of a `graph_type`."""

        def kernel(*arguments: Any) -> Any:
            call = unflatten(self.call_type, graph_type, iter(arguments))
            if self.check is not None:
                self.check(call)
            return _as_tuple(self.forward(call))

        def fake(*arguments: Any) -> Any:
            return _as_tuple(self.fake(unflatten(self.call_type, graph_type, iter(arguments))))

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            if not isinstance(output, Tensor):
                ctx.mark_non_differentiable(*[kept for kept in output[1:] if kept is not None])
            call = unflatten(self.call_type, graph_type, iter(inputs))
            tensors, ctx.note = self.saving.part(call, output)
            ctx.save_for_backward(*tensors)

        schema = schema_of(self.call_type, graph_type, self.results_type)
        op = torch.library.custom_op(f"fastfagcn::{name}", kernel, mutates_args=(), schema=schema, tags=tags)
        op.register_fake(fake)
        if self.backward is not None:
            names = list(leaves_of(self.call_type, graph_type))
            op.register_autograd(self.wire_backward(names), setup_context=setup_context)
        return op


def _as_tuple(results: Any) -> Any:
    return results if isinstance(results, Tensor) else tuple(results)


def _has_handle(record: Any) -> bool:
    return isinstance(record, Handle) or any(is_record(field) and _has_handle(field) for field in record)


def _is_addressable(record: Any) -> bool:
    """Whether a kernel may read each tensor at its address. A subclass may only wrap its data."""
    for field in record:
        kind = type(field)
        if kind is Tensor:
            if is_zero_without_memory(field):
                return False
        elif kind not in _HARMLESS_TYPES and (
            kind is Handle or not (is_record(field) and _is_addressable(field))
        ):
            return False
    return True


def takes_direct_route(call: Any) -> bool:
    """Whether a sparse op would hand this call straight to its kernel."""
    is_watched = in_transform() or torch.compiler.is_compiling() or count_dispatch_modes()
    return not is_watched and call.backend != "reference" and _is_addressable(call)


def is_traced(x: Tensor) -> bool:
    """Whether `x` may have no data, or a dispatch mode wants to see each op."""
    return torch.compiler.is_compiling() or type(x) not in PLAIN_TYPES or count_dispatch_modes() > 0


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def kernels_can_take(grad: Tensor) -> bool:
    """Whether a backward pass is outside any transform, and `grad` is not a whole batch of gradients."""
    return not (in_transform() or is_batch_of_gradients(grad))


def differentiate(reference: Callable[[Call], Tensor], step: Backward[Call]) -> Gradients:
    """The gradients by way of the reference. They can be differentiated again, and batched."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh aliases give partial derivatives, even where one argument was computed from another.
        inputs = {name: (given := getattr(step.call, name)).view_as(given) for name in step.needs}
        out = reference(step.call._replace(**inputs))
    gradients = torch.autograd.grad(out, list(inputs.values()), step.grad, create_graph=create_graph)
    return dict(zip(inputs, gradients, strict=True))
