"""Torch's tracer, dynamo, set up for a user who has not asked for a compiler and must not notice one."""

import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from types import FunctionType
from typing import Any

import numpy as np
import torch

from fastfagcn import _compat
from fastfagcn.rewriting.findings import note

_OPTIONS = {
    # Sizes that depend on the data, as after `edge_index[:, mask]`, need not stop a trace that makes no code.
    "capture_dynamic_output_shape_ops": True,
    "capture_scalar_outputs": True,
    "do_not_emit_runtime_asserts": True,
    "skip_nnmodule_hook_guards": False,  # Hooks that are added later must run.
    "trace_numpy": False,  # NumPy's results and random numbers must remain its own.
    "allow_unspec_int_on_nn_module": False,
    "optimize_ddp": False,
    "recompile_limit": 16,
}
_CALLS_THAT_TRACE = 4  # Hiding warnings is too slow, and not thread-safe, to go on with for ever.

# A trace unrolls every loop and follows every item of a list, so one over the nodes would take hours.
# Effort is counted in values followed, and not in seconds, so that every run takes the same route. The limit
# is a few seconds' work, or about 60 calls of a PyG layer.
_MOST_EFFORT, _EFFORT_OF_A_TENSOR, _LONGEST_LIST = 70_000, 20, 1000
_serials = count()


class _Tracing(threading.local):
    is_ours = False  # The user's own `torch.compile` must behave as it always has.
    effort = 0


_tracing = _Tracing()


class Traced:
    """Calls a method through traces of its own, which `backend` rewrites."""

    def __init__(self, name: str, backend: Callable[..., Any], is_whole: bool) -> None:
        self._function = torch.compile(
            own_copy(_call_if_traced if is_whole else _call, name), backend=backend, fullgraph=is_whole
        )
        self._set_options = _compat.tracer_options(**_OPTIONS, suppress_errors=not is_whole)
        self._calls = 0

    def __call__(self, method: Any, module: Any, args: Any, kwargs: Any) -> Any:
        restore_options, was_ours = self._set_options(), _tracing.is_ours
        _tracing.is_ours, _tracing.effort = True, 0
        try:
            self._calls += 1
            with _without_tracers_warnings() if self._calls <= _CALLS_THAT_TRACE else nullcontext():
                return self._function(method, module, args, kwargs)
        finally:
            _tracing.is_ours = was_ours
            restore_options()


def _call(method: Any, module: Any, args: Any, kwargs: Any) -> Any:
    return method(module, *args, **kwargs)


def _call_if_traced(method: Any, module: Any, args: Any, kwargs: Any) -> Any:
    """Torch objects to an untraced call only after running it, when a second try would repeat its effects."""
    if not torch.compiler.is_compiling():
        raise RuntimeError("torch's tracer is switched off, or found no tensor to follow")
    return method(module, *args, **kwargs)


def own_copy(function: Any, name: str) -> Any:
    """A copy of a function, with a code object and a name of its own.

    The tracer keeps only a few traces for each code object, so models that shared one would use them up. It
    also remembers by the name which sizes have varied.
    """
    code = function.__code__.replace(co_name=f"{name}_{next(_serials)}")
    return FunctionType(code, function.__globals__, name, function.__defaults__, function.__closure__)


def first_line(message: object) -> str:
    return next(iter(str(message).strip().splitlines()), type(message).__name__)[:200]


def _end_a_long_trace(is_tensor: bool = False, list_length: int = 0) -> None:
    if _tracing.is_ours:
        _tracing.effort += _EFFORT_OF_A_TENSOR if is_tensor else 1
        if _tracing.effort > _MOST_EFFORT or list_length > _LONGEST_LIST:
            _tracing.effort = 0  # The tracer needs a little more to end this trace, and may begin another.
            raise OverflowError("it has a long Python loop or list, which would take too long to follow")


def _numpy_constant(function: Any, *arguments: Any) -> float | None:
    """Research code writes `np.sqrt(width)` for `math.sqrt(width)`, which need not end a trace."""
    is_on_numbers = isinstance(function, np.ufunc) and all(type(given) in (int, float) for given in arguments)
    value = function(*arguments) if _tracing.is_ours and is_on_numbers else None
    return float(value) if type(value) is np.float64 else None


@contextmanager
def _without_tracers_warnings() -> Iterator[None]:
    """Hide dynamo's advice on torch.compile, which the user has not called. The report gives the cause."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"torch\._dynamo")
        yield


def _report_instead_of_logging(record: logging.LogRecord) -> bool:
    if _tracing.is_ours and record.levelno >= logging.WARNING:
        note(False, f"a function runs as written: {first_line(record.getMessage())}", "")
        return False
    return True


logging.getLogger(_compat.TRACER_LOGGER).addFilter(_report_instead_of_logging)
_compat.watch_traced_values(_end_a_long_trace)
_compat.fold_numpy_calls(_numpy_constant)
