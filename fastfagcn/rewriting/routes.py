"""How one method of an accelerated module is run: traced whole, traced in pieces, or as written."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from enum import Enum, auto
from functools import cached_property
from inspect import unwrap
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Proxy
from torch.nn.parameter import is_lazy

from fastfagcn import _compat
from fastfagcn.rewriting.backend import Rewritten
from fastfagcn.rewriting.findings import Findings, note, running, users_line
from fastfagcn.rewriting.single_calls import SingleCalls, outside_single_calls
from fastfagcn.rewriting.tracer import Traced, first_line

_TRIES_IN_PIECES = 2  # A first call often only prepares what later ones use.
# A call with up to this many numbers in its arguments is so quick that even a cached trace slows it.
_LARGEST_TINY_CALL = 1 << 14


class Route(Enum):
    WHOLE = auto()
    PIECES = auto()
    NOTHING_TO_TRACE = auto()  # as written, and this call tells the methods within it the same
    WRITTEN = auto()


class _NoGathers(Exception):
    pass


class Router:
    """Every method starts by being traced whole. It has a route for training, and one for evaluation."""

    def __init__(self, name: str, module_name: str, findings: Findings, is_main: bool) -> None:
        self.name, self.module_name, self.findings, self.is_main = name, module_name, findings, is_main
        self.routes = {True: Route.WHOLE, False: Route.WHOLE}
        self.too_small = {True: 0, False: 0}  # Calls up to this size have had nothing to convert.
        self.calls_in_pieces = {True: 0, False: 0}
        self.has_gathers = False

    def call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        training, given = module.training, (*args, *kwargs.values())
        size = sum(map(_size_of, given))
        if 0 < size <= self.too_small[training]:
            running.is_too_small = True
            try:
                return self._as_written(module, args, kwargs)
            finally:
                running.is_too_small = False
        is_watched = _compat.in_transform() or _compat.count_dispatch_modes()
        if is_watched or any(isinstance(argument, Proxy) for argument in given):
            return self._as_written(module, args, kwargs)
        before = running.findings, running.name, running.module, running.has_nothing_to_trace
        running.findings, running.name, running.module = self.findings, self.module_name, module
        is_inner, gains = before[0] is not None, running.gains
        try:
            route = Route.WRITTEN if running.has_nothing_to_trace else self.routes[training]
            if route is not Route.WRITTEN and (obstacle := _obstacle_to_tracing(module)) is not None:
                note(False, f"{self.name} runs as written while {obstacle}", "")
                return self._as_written(module, args, kwargs)
            out, self.routes[training] = self._follow(route, module, args, kwargs)
        finally:
            running.findings, running.name, running.module, running.has_nothing_to_trace = before
        if not is_inner:
            is_settled = self.calls_in_pieces[training] not in range(1, _TRIES_IN_PIECES)
            is_vain = running.gains == gains and is_settled and not _compat.is_checkpointed()
            if is_vain and size <= _LARGEST_TINY_CALL:
                self.too_small[training] = max(size, self.too_small[training])
            if self.findings.calls_until_warning and is_settled:
                self._warn_if_nothing_was_fused()
        return out

    def _follow(self, route: Route, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Route]:
        """The result, and the next call's route. A call that fails as written changes no route."""
        reason = None
        if route is Route.WHOLE:
            running.is_unrepeatable = False
            try:
                with outside_single_calls():
                    return self._whole(getattr(type(module), self.name), module, args, kwargs), route
            except Exception as error:
                if running.is_unrepeatable or isinstance(error, (MemoryError, torch.OutOfMemoryError)):
                    raise
                # A trace applies Python's side effects only after its graph has run. None has happened yet,
                # so the call can begin again on another route.
                route, reason = self._route_after(error, getattr(type(module), self.name))
        if route is Route.PIECES:
            out, route = self._in_pieces(module, args, kwargs)
        else:
            running.has_nothing_to_trace |= route is Route.NOTHING_TO_TRACE
            with _single_calls():
                out, route = self._as_written(module, args, kwargs), Route.WRITTEN
        if reason is not None:
            note(False, *reason)
        return out, route

    def _route_after(self, error: Exception, method: Any) -> tuple[Route, tuple[str, str] | None]:
        if isinstance(getattr(error, "inner_exception", None), _NoGathers):
            return Route.NOTHING_TO_TRACE, None
        frames = getattr(error, "real_stack", None) or []
        line = users_line(tuple((frame.filename, frame.lineno) for frame in reversed(frames)))
        if not line and (code := getattr(unwrap(method), "__code__", None)):
            line = f"{code.co_filename}:{code.co_firstlineno}"
        is_refused = isinstance(getattr(error, "inner_exception", None), NotImplementedError)
        cause = first_line(getattr(error, "inner_exception", error))
        # Only `forward` is traced in pieces. Another method may be a whole training loop, in which only the
        # calls of modules are worth tracing.
        if self.name == "forward" and (is_refused or _compat.is_untraceable_code(error)):
            return Route.PIECES, (f"{self.name} is traced in pieces, between what cannot be: {cause}", line)
        return Route.WRITTEN, (f"{self.name} runs as written, as tracing it failed: {cause}", line)

    def _in_pieces(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Route]:
        has_met_gathers, running.has_met_gathers = running.has_met_gathers, False
        with _single_calls():
            out = self._pieces(getattr(type(module), self.name), module, args, kwargs)
        self.has_gathers |= running.has_met_gathers
        running.has_met_gathers |= has_met_gathers
        self.calls_in_pieces[module.training] += not _compat.is_checkpointed()
        is_vain = not self.has_gathers and self.calls_in_pieces[module.training] >= _TRIES_IN_PIECES
        return out, Route.NOTHING_TO_TRACE if is_vain else Route.PIECES

    def _as_written(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return getattr(type(module), self.name)(module, *args, **kwargs)

    @cached_property
    def _whole(self) -> Traced:
        return Traced(self.name, self._rewrite_whole, is_whole=True)

    @cached_property
    def _pieces(self) -> Traced:
        return Traced(self.name, _rewrite_piece, is_whole=False)

    def _rewrite_whole(self, module: GraphModule, _: Any) -> Callable[..., Any]:
        rewritten = _rewrite(module)
        self.has_gathers |= rewritten.has_gathers
        if not self.has_gathers:
            for step in rewritten.dead_ends:
                note(False, step.why_rows_are_made, step.line)
            raise _NoGathers
        return rewritten.run

    def _warn_if_nothing_was_fused(self) -> None:
        findings = self.findings
        findings.calls_until_warning = 0 if self.is_main else findings.calls_until_warning - 1
        if not findings.calls_until_warning:
            reasons = [
                f"\n  {found}" for found in findings.found.values() if found.line and not found.converted
            ]
            why = "".join(reasons[:5]) or " It has no gather that is summed, and no sparse product."
            warnings.warn(f"fastfagcn.accelerate fused nothing in this model.{why}", stacklevel=7)


def _size_of(argument: Any, depth: int = 3) -> int:
    """The numbers in a tensor, or in the tensors of a dictionary or of PyG's `Data`."""
    if isinstance(argument, Tensor):
        return argument.numel()
    stores = argument.stores if hasattr(type(argument), "stores") else []
    mappings = [argument] if isinstance(argument, dict) else stores
    return sum(_size_of(value, depth - 1) for each in mappings if depth for value in each.values())


def _rewrite(module: GraphModule) -> Rewritten:
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    if any(
        getattr(n.target, "__name__", "") == _compat.TRACED_FUNCTION for graph in graphs for n in graph.nodes
    ):
        raise NotImplementedError("a traced autograd.Function would lose its second derivatives")
    return Rewritten(module)


def _rewrite_piece(module: GraphModule, _: Any) -> Callable[..., Any]:
    return _rewrite(module).run


def _single_calls() -> Any:
    return nullcontext() if isinstance(_compat.innermost_function_mode(), SingleCalls) else SingleCalls()


_hooks_of = itemgetter(*_compat.MESSAGE_PASSING_HOOKS)


def _obstacle_to_tracing(root: nn.Module) -> str | None:
    """A state in which tracing would change what a module does, or be in vain."""
    states = [vars(root)]
    for state in states:  # This runs on every call, and `root.modules()` would take several times as long.
        if _compat.MESSAGE_PASSING_HOOKS[0] in state and any(_hooks_of(state)):
            return "a layer has message-passing hooks, which PyG skips in a trace"
        if state[_compat.FORWARD_PRE_HOOKS] and any(map(is_lazy, state[_compat.PARAMETERS].values())):
            return "its parameters have no sizes yet"
        if state[_compat.SUBMODULES]:
            states += [vars(module) for module in state[_compat.SUBMODULES].values() if module is not None]
    return None
