"""Every private name of torch and PyG that this package uses. tests/test_compat.py tests each of them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

Function = TypeVar("Function", bound=Callable[..., Any])


def in_transform() -> bool:
    """Whether a tool that needs torch's own ops is active: `torch.func`, forward AD, `jit.trace` or ONNX."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None  # `torch.jit.is_tracing`, without two calls of Python
        or (torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export())  # the cheap test first
    )


_TRACES_NAMED_TUPLES = torch.__version__ >= "2.11"


def can_read_named_tuples() -> bool:
    """False inside `torch.compile` up to torch 2.10, which cannot read a named tuple's properties."""
    return _TRACES_NAMED_TUPLES or not torch.compiler.is_dynamo_compiling()


def replaced(record: Any, **changes: Any) -> Any:
    """A named tuple's `_replace`, which `torch.compile` cannot follow in every version."""
    kind = type(record)
    return kind(*[changes.get(name, record[place]) for place, name in enumerate(kind._fields)])


_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")  # up to torch 2.15


def is_exporting() -> bool:
    """`torch.compiler.is_exporting()`, which up to torch 2.11 is also true under `torch.compile`."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORTING_FLAG else torch.compiler.is_exporting()


def outside_transforms() -> AbstractContextManager[Any]:
    """A context whose new tensors are not wrapped by an active `torch.func` transform."""
    return torch._C._DisableFuncTorch()


def apply_outside_transforms(function: Any) -> Callable[..., Any]:
    """`function.apply` without its handling of `torch.func`, which takes as long as a tiny kernel."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def release_saved_tensors(ctx: Any) -> None:
    """Drop a backward node's own references to its saved tensors, unless the graph is being retained."""
    ctx.maybe_clear_saved_tensors()


# How many dispatch modes are active, such as a fake mode or a FLOP counter. Each wants to see every op.
count_dispatch_modes = torch._C._len_torch_dispatch_stack

# The functions of `torch` itself, whatever a library has since put in their place, as PyG does.
BUILT_IN_FUNCTIONS = torch._C._VariableFunctions

# Whether a gradient is a whole batch of them, from `autograd.grad(is_grads_batched=True)`.
is_batch_of_gradients = torch._C._functorch.is_legacy_batchedtensor

# Whether a tensor is all zeros and has no memory, as the gradient of `sgn` is.
is_zero_without_memory = Tensor._is_zerotensor


# Tells a tracer that a condition on sizes holds.
assume = torch._check


def constant_while_compiling(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def raw_stream(device_index: int) -> int:
    """The address of a GPU's current stream. The public call would add a tenth to a small graph's time."""
    return torch._C._cuda_getCurrentRawStream(device_index)


class UncheckedAdam(torch.optim.Adam):
    """Adam, without the check in each step of whether a CUDA graph is being captured.

    That check asks for the GPU's current stream even if the weights are on the CPU. Doing so opens a CUDA
    context, which takes GPU memory, and fails if the card is full.
    """

    def _accelerator_graph_capture_health_check(self) -> None:
        """Check nothing."""

    _cuda_graph_capture_health_check = _accelerator_graph_capture_health_check  # its name in older versions


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T by oneDNN, which on AMD processors is faster than the library behind `torch.mm`."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def count_writes(tensor: Tensor) -> int:
    """How often torch has changed `tensor` in place. An inference tensor keeps no count, and gives 0."""
    return 0 if tensor.is_inference() else tensor._version


def stored_coo_entries(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO matrix as they are stored, even if it is not coalesced."""
    return matrix._indices(), matrix._values()


def is_checkpointed() -> bool:
    """Whether this may be a first pass of activation checkpointing that records, or any second pass.

    Both passes must save the same tensors. The reentrant kind's first pass merely has no gradients.
    """
    is_hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return is_hooked or torch._C._current_graph_task_id() != -1


def innermost_function_mode() -> Any:
    count = torch._C._len_torch_function_stack()
    return torch._C._get_function_stack_at(count - 1) if count else None


def tracer_options(**options: Any) -> Callable[[], Callable[[], None]]:
    """A function that gives dynamo these options, and returns the function that takes them back."""
    from torch._dynamo import config

    return config._make_closure_patcher(**options)


def never_start_a_trace_in(function: Callable[..., Any]) -> None:
    """Dynamo then follows `function` only when it is called from code that is being traced."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


def watch_traced_values(on_value: Callable[..., None]) -> None:
    """Have dynamo call `on_value(is_tensor=)` for each value it follows, and `(list_length=)` for a list.

    Dynamo has no limit on the length of a trace. An exception from `on_value` is the way to end one.
    """
    from torch._dynamo.variables import TensorVariable, base, lists

    make_value, make_list = base.VariableTracker.__init__, lists.BaseListVariable.__init__

    def make_watched_value(self: Any, *args: Any, **kwargs: Any) -> None:
        on_value(is_tensor=type(self) is TensorVariable)
        make_value(self, *args, **kwargs)

    def make_watched_list(self: Any, items: list[Any], *args: Any, **kwargs: Any) -> None:
        on_value(list_length=len(items))
        make_list(self, items, *args, **kwargs)

    base.VariableTracker.__init__ = make_watched_value  # type: ignore[method-assign]
    lists.BaseListVariable.__init__ = make_watched_list  # type: ignore[method-assign]


def fold_numpy_calls(fold: Callable[..., float | None]) -> None:
    """Have dynamo take a NumPy call on constants for the constant `fold(function, *arguments)`, if any."""
    from torch._dynamo.variables import ConstantVariable, NumpyVariable

    trace_call = NumpyVariable.call_function

    def fold_or_trace(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        is_constant = not kwargs and all(argument.is_python_constant() for argument in args)
        value = fold(self.value, *(given.as_python_constant() for given in args)) if is_constant else None
        return trace_call(self, tx, args, kwargs) if value is None else ConstantVariable.create(value)

    NumpyVariable.call_function = fold_or_trace  # type: ignore[method-assign]


def is_untraceable_code(error: Exception) -> bool:
    """Whether dynamo stopped at something that it could step around by breaking the graph."""
    from torch._dynamo import exc

    return isinstance(error, (exc.Unsupported, exc.UserError))


# The logger by which dynamo tells that it gave up on a function.
TRACER_LOGGER = "torch._dynamo.convert_frame"

# The names of the traced nodes that hold a checkpointed function and a user's `autograd.Function`.
TRACED_CHECKPOINT, TRACED_FUNCTION = "tag_activation_checkpoint", "autograd_function_apply"
CHECKPOINT_CONTEXT = "_checkpoint_context_fn"

# The method by which `DataParallel` copies a module.
REPLICATE = "_replicate_for_data_parallel"

# What parameters turn into while a program is exported or its shapes are worked out.
TRACING_TENSORS = (FakeTensor, FunctionalTensor)

# A module's dictionaries of submodules and of parameters. `module.name` takes 2 µs, which small graphs feel.
SUBMODULES = "_modules"
PARAMETERS = "_parameters"

# The hooks that run when any module is called.
GLOBAL_CALL_HOOKS = (
    torch_module._global_forward_pre_hooks,
    torch_module._global_forward_hooks,
    torch_module._global_backward_pre_hooks,
    torch_module._global_backward_hooks,
)

# A module's attributes that are empty or None while calling it runs nothing but its `forward`.
FORWARD_PRE_HOOKS = "_forward_pre_hooks"
CALL_WRAPPERS = ("_forward_hooks", "_backward_pre_hooks", "_backward_hooks", "_compiled_call_impl")

# The methods of PyG's `MessagePassing` that can have hooks, and the attributes that hold those.
MESSAGE_PASSING_STEPS = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
MESSAGE_PASSING_HOOKS = tuple(
    f"_{step}_{moment}_hooks" for step in MESSAGE_PASSING_STEPS for moment in ("forward_pre", "forward")
)

# Where PyG's layers keep the graph of `cached=True`, by the argument's type. `reset_parameters` clears both.
CACHED_TENSOR = "_cached_edge_index"
CACHED_SPARSE_TENSOR = "_cached_adj_t"


def take_attention(layer: Any) -> Tensor | None:
    """Remove and return the attention that the `message` of PyG's `FAConv` has left on the layer."""
    alpha, layer._alpha = layer._alpha, None
    return alpha


class GeneralPropagate:
    """A mix-in that lets PyG's general methods stand in for those that it generates for each layer."""

    flow: str

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Generate nothing."""

    def edge_updater(self: Any, edge_index: Any, size: Any = None, **kwargs: Any) -> Any:
        """Unlike PyG's general method, the generated one heeds `size`, and shows hooks each edge's values."""
        collected = self._collect(
            self._edge_user_args, edge_index, self._check_input(edge_index, size), kwargs
        )
        arguments = self.inspector.collect_param_data("edge_update", collected)
        for hook in self._edge_update_forward_pre_hooks.values():
            call = edge_index, size, arguments
            edge_index, size, arguments = hook(self, call) or call
        out = self.edge_update(**arguments)
        for hook in self._edge_update_forward_hooks.values():
            replacement = hook(self, (edge_index, size, arguments), out)
            out = out if replacement is None else replacement
        return out

    def _collect(self, args: Any, edge_index: Any, size: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        # The generated method reads a pair as (senders, receivers), whatever the flow.
        if self.flow == "target_to_source":
            kwargs = {
                name: value[::-1] if isinstance(value, tuple) else value for name, value in kwargs.items()
            }
        if isinstance(edge_index, Tensor) and edge_index.is_sparse:
            edge_index = edge_index.to_sparse_csr()  # PyG marks a COO matrix in place, which autograd refuses
        return super()._collect(args, edge_index, size, kwargs)  # type: ignore[misc]
