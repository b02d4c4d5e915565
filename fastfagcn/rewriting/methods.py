"""Puts a `Router` behind the methods of a model's modules. Their classes stay as they are."""

import inspect
from functools import update_wrapper
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fastfagcn._compat import REPLICATE
from fastfagcn.rewriting.findings import Findings, running
from fastfagcn.rewriting.routes import Router
from fastfagcn.rewriting.tracer import own_copy

_LIBRARIES = ("torch.", "torch_geometric.", "fastfagcn.")
# The modules of these packages gather nothing, or run on the kernels already.
_WITHOUT_GATHERS = ("torch.", "fastfagcn.", *(f"torch_geometric.nn.{p}." for p in ("dense", "norm", "aggr")))


def route_methods(module: nn.Module, name: str, findings: Findings, is_model: bool = False) -> bool:
    """Give a module bound methods of its own that hide those of its class, and return whether it has any."""
    state = vars(module)
    for ours in _our_names(module):
        del state[ours]
    methods = {key: method for key, method in _methods_to_route(type(module)).items() if key not in state}
    for key, method in methods.items():
        router = Router(key, name, findings, is_main=is_model and key == "forward")
        state[key] = MethodType(update_wrapper(_routed(router), method), module)
    if methods:
        state.update({key: MethodType(function, module) for key, function in _COPYING.items()})
    return bool(methods)


def _methods_to_route(kind: type) -> dict[str, Any]:
    """`forward`, and the public methods that the user wrote beside it, such as `encode` and `decode`."""
    methods, owners = dict[str, Any](), kind.__mro__
    for owner in owners[: 1 + next(at for at, owner in enumerate(owners) if "forward" in vars(owner))]:
        if not owner.__module__.startswith(_LIBRARIES):
            written = [
                n for n, m in vars(owner).items() if getattr(m, "__module__", None) == owner.__module__
            ]
            methods |= {name: inspect.getattr_static(kind, name) for name in written if name[0] != "_"}
    for owner in owners:
        if owner.__module__.startswith(_LIBRARIES):  # A library calls these itself, as PyG does `message`.
            methods = {name: method for name, method in methods.items() if name not in vars(owner)}
    forward = inspect.getattr_static(kind, "forward")
    if issubclass(kind, nn.Sequential) or not str(getattr(forward, "__module__", "")).startswith(
        _WITHOUT_GATHERS
    ):
        methods["forward"] = forward
    return {
        name: m for name, m in methods.items() if inspect.isfunction(m) and not inspect.isgeneratorfunction(m)
    }


def _routed(router: Router) -> Any:
    name, call = router.name, torch.compiler.disable(router.call)

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Inside a trace, ours or the user's, this is the method of the class.
        if (
            torch.compiler.is_compiling()
            or running.is_too_small
            or not (name == "forward" or _has_tensor(args, kwargs))
        ):
            return getattr(type(self), name)(self, *args, **kwargs)
        return call(self, args, kwargs)

    routed = own_copy(method, name)
    routed.router = router
    return routed


def _has_tensor(args: Any, kwargs: Any) -> bool:
    return any(isinstance(given, Tensor) for given in (*args, *kwargs.values()))


def _our_names(module: nn.Module) -> list[str]:
    bound = {name: value.__func__ for name, value in vars(module).items() if isinstance(value, MethodType)}
    return [
        name
        for name, f in bound.items()
        if f is _COPYING.get(name) or type(getattr(f, "router", 0)) is Router
    ]


def _bare(module: nn.Module) -> Any:
    """A twin of a module, with the same parameters and submodules, and the methods of its class."""
    twin, ours = object.__new__(type(module)), _our_names(module)
    vars(twin).update({name: value for name, value in vars(module).items() if name not in ours})
    return twin


def remake(make: Any, arguments: tuple[Any, ...]) -> nn.Module:
    """Make the empty module from which a copy or an unpickled model is filled. Pickles name this function."""
    module = make(*arguments)
    route_methods(module, "", Findings())
    return module


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    make, arguments, *rest = _bare(module).__reduce_ex__(protocol)
    return remake, (make, arguments), *rest


def _replicate(module: nn.Module) -> nn.Module:
    replica = getattr(type(module), REPLICATE)(module)
    vars(replica).update(
        {name: MethodType(vars(module)[name].__func__, replica) for name in _our_names(module)}
    )
    return replica


def _for_torchscript(module: nn.Module) -> nn.Module:
    twin = _bare(module)
    return twin.__prepare_scriptable__() if hasattr(twin, "__prepare_scriptable__") else twin


# A copy must get methods that are bound to itself, and TorchScript reads the source of the class's.
_COPYING: dict[str, Any] = {
    "__reduce_ex__": _reduce,
    REPLICATE: _replicate,
    "__prepare_scriptable__": _for_torchscript,
}
