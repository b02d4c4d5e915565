"""A deep copy of a user's module, including what `copy.deepcopy` refuses or leaves tied to the original."""

import copy
from collections.abc import Iterator
from itertools import chain
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy


def copy_module(module: nn.Module) -> nn.Module:
    """The copy's lambdas and hooks refer to its own layers, where the original's refer to the original's."""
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
