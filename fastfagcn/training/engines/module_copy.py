"""A private copy of a user's module, so that training and predicting never change the original."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from types import CellType, FunctionType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastfagcn.training.errors import SettingsError

# A module, or a function of no arguments that makes one.
UserModel: TypeAlias = nn.Module | Callable[[], nn.Module]


def copy_of(user_model: UserModel) -> nn.Module:
    """A module that we may change, and that remembers no graph."""
    module = user_model
    if callable(user_model) and not isinstance(user_model, nn.Module):
        _check_call(
            user_model, (), "model must be a torch module, or a function of no arguments that makes one"
        )
        module = user_model()
    if not isinstance(module, nn.Module):
        raise SettingsError(
            f"model must be a torch module, or a function that returns one, got {type(module).__name__}"
        )
    _check_call(module.forward, ("x", "edge_index"), "model is called as model(x, edge_index)")
    try:
        module = _deep_copy(module)
    except (RuntimeError, TypeError) as error:
        raise SettingsError(
            f"model is used through a copy, but copy.deepcopy fails on it: {error}"
        ) from error
    for layer in module.modules():
        if getattr(layer, "cached", None) is True and hasattr(layer, "reset_parameters"):
            _forget_graph(layer)
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False  # The gradient is the same, and Adam takes only dense ones.
    return module


def _check_call(function: Callable[..., Any], arguments: tuple[str, ...], rule: str) -> None:
    """Refuse a function that cannot take these arguments. One with no signature gets the benefit of doubt."""
    try:
        with suppress(ValueError):
            inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise SettingsError(f"{rule}, but that fails: {error}") from error


def _forget_graph(layer: Any) -> None:
    """A PyG layer with `cached=True` answers for the first graph that it saw, until it is reset."""
    weights = {name: value.clone() for name, value in layer.state_dict().items() if not is_lazy(value)}
    with torch.random.fork_rng([]):
        layer.reset_parameters()
    layer.load_state_dict(layer.state_dict() | weights)


def _deep_copy(module: nn.Module) -> nn.Module:
    """`copy.deepcopy` alone would leave the copy's lambdas and hooks calling the original's layers."""
    copies: dict[int, Any] = _awkward_tensors(module)
    own = set(map(id, chain(module.modules(), module.parameters(), module.buffers())))
    functions = [value for value in _attributes(module) if isinstance(value, FunctionType)]
    cells = [cell for function in functions for cell in function.__closure__ or () if _holds(cell, own)]
    # The new cells are filled last, since what they will hold is not copied yet.
    new_cells = {id(cell): CellType() for cell in cells}
    for function in functions:
        if any(id(cell) in new_cells for cell in function.__closure__ or ()):
            copies[id(function)] = _with_cells(function, new_cells)
    duplicate = copy.deepcopy(module, copies)
    for cell in cells:
        new_cells[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, copies)
    return duplicate


def _attributes(module: nn.Module) -> Iterator[Any]:
    """Those of all layers, and the items of those that are containers, such as buffers and hooks."""
    for layer in module.modules():
        for value in vars(layer).values():
            if isinstance(value, dict):
                yield from value.values()
            elif isinstance(value, (list, tuple)):
                yield from value
            else:
                yield value


def _awkward_tensors(module: nn.Module) -> dict[int, Tensor]:
    """Copies by id of what torch cannot copy: lazy buffers, and results of a call that a layer has kept."""
    copies: dict[int, Tensor] = {}
    for tensor in _attributes(module):
        if not isinstance(tensor, Tensor) or isinstance(tensor, nn.Parameter):
            continue
        if is_lazy(tensor):
            lazy_type: Any = type(tensor)
            copies[id(tensor)] = lazy_type(device=tensor.device, dtype=tensor.dtype)
        elif not tensor.is_leaf:
            copies[id(tensor)] = tensor.detach().clone()
    return copies


def _holds(cell: CellType, ids: set[int]) -> bool:
    """Whether a closure's variable is one of these objects, or a method of one."""
    try:
        value = cell.cell_contents
    except ValueError:  # The variable was never assigned.
        return False
    return id(getattr(value, "__self__", value)) in ids


def _with_cells(function: FunctionType, new_cells: dict[int, CellType]) -> FunctionType:
    closure = tuple(new_cells.get(id(cell), cell) for cell in function.__closure__ or ())
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin
