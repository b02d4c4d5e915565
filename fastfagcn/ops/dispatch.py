"""How a call reaches a kernel: directly when eager, and as a registered op when something is tracing it.

A registered op costs about three times as much Python as an `autograd.Function`, which decides the speed on
small graphs. Both routes are made here from one set of functions.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_KERNEL_TYPES = frozenset((torch.nn.Parameter, list, float, bool, str))


def needs_reference() -> bool:
    """Whether the caller is inside a transform that only plain torch operations support."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )


def needs_gradient(tensors: tuple[Tensor | None, ...]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def is_traced(x: Tensor) -> bool:
    """Whether `x` may have no data, or a dispatch mode wants to see each op."""
    return (
        torch.compiler.is_compiling()
        or type(x) not in PLAIN_TYPES
        or torch._C._len_torch_dispatch_stack() > 0
    )


def _needs_dispatcher(arguments: tuple[Any, ...]) -> bool:
    """Whether the call is traced, or an argument may have a null address, which a kernel takes for "absent".

    A subclass may only wrap its data, and some gradients, such as that of `sgn`, are zeros with no memory.
    """
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    for argument in arguments:
        if argument is not None:
            kind = type(argument)
            if argument._is_zerotensor() if kind is Tensor else kind not in _KERNEL_TYPES:
                return True
    return False


def backward_needs_reference(grad: Tensor) -> bool:
    """Whether a backward pass is inside a transform, or `grad` is a whole batch of gradients."""
    return needs_reference() or torch._C._functorch.is_legacy_batchedtensor(grad)


def is_last_backward(ctx: Any) -> bool:
    """Whether nothing reads the results that `ctx` saved after this pass. A registered op's caller may."""
    return ctx.is_eager and not (
        torch.compiler.is_compiling() or torch._C._autograd._get_current_graph_task_keep_graph()
    )


def _register(name: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    op = torch.library.custom_op(f"fastfagcn::{name}", kernel, mutates_args=())
    op.register_fake(fake)
    return op


def plain_op(name: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel with no gradient, whose first argument is a tensor. Only an eager call passes keywords on."""
    registered = _register(name, kernel, fake)

    def call(*arguments: Any, **when_eager: Any) -> Any:
        return registered(*arguments) if _needs_dispatcher(arguments) else kernel(*arguments, **when_eager)

    return call


def differentiable_op(
    name: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[[Any, tuple[Any, ...], Any], None],
    backward: Callable[[Any, Tensor], tuple[Tensor | None, ...]],
    recheck: Callable[..., object] | None = None,
) -> Callable[..., Tensor]:
    """A kernel with a gradient, whose first argument is a tensor.

    Of several results only the first is returned; the others are for `save(ctx, arguments, results)`.
    `backward(ctx, grad)` gives the gradients of as many leading arguments as have one.
    `recheck(*arguments)` guards the registered op, which an exported program calls with whatever it is given.
    """

    @wraps(kernel)
    def rechecked_kernel(*arguments: Any) -> Any:
        if recheck is not None:
            recheck(*arguments)
        return kernel(*arguments)

    registered = _register(name, rechecked_kernel, fake)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if not isinstance(output, Tensor):
            ctx.mark_non_differentiable(*output[1:])
        ctx.no_gradients = tuple([None] * len(a) if _is_tensor_list(a) else None for a in inputs)
        ctx.is_eager = False
        save(ctx, inputs, output)

    def registered_backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Any, ...]:
        gradients = backward(ctx, grad)
        # The dispatcher leaves out last arguments that have their default.
        return gradients + ctx.no_gradients[len(gradients) : len(ctx.needs_input_grad)]

    registered.register_autograd(registered_backward, setup_context=setup_context)
    no_gradients = (None,) * (len(kernel.__annotations__) - 1)

    def eager_forward(ctx: Any, *arguments: Any) -> Tensor:
        results = kernel(*arguments)
        ctx.is_eager = True
        save(ctx, arguments, results)
        return _first(results)

    def eager_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        gradients = backward(ctx, grad)
        return gradients + no_gradients[len(gradients) :]

    methods = {"forward": staticmethod(eager_forward), "backward": staticmethod(eager_backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    # `Function.apply` only adds the handling of `torch.func`, which never reaches a kernel.
    apply = super(torch.autograd.Function, function).apply

    def call(*arguments: Any) -> Tensor:
        if _needs_dispatcher(arguments):
            return _first(registered(*arguments))
        return apply(*arguments) if torch.is_grad_enabled() else _first(kernel(*arguments))

    return call


def _first(results: Tensor | tuple[Tensor, ...]) -> Tensor:
    return results if isinstance(results, Tensor) else results[0]


def _is_tensor_list(argument: object) -> bool:
    return isinstance(argument, list) and isinstance(argument[0], Tensor)
