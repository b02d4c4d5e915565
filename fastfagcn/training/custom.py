"""The user's own module as the model. It comes only from the caller, and never from a run folder."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastfagcn.training.custom_engine import CustomEngine
from fastfagcn.training.errors import RunFolderError, SettingsError
from fastfagcn.training.models import CUSTOM
from fastfagcn.training.module_copy import copy_module
from fastfagcn.training.run_folder import RunFolder

# A module, or a function of no arguments that makes one.
CustomModel: TypeAlias = nn.Module | Callable[[], nn.Module]


def take_custom(options: dict[str, Any]) -> CustomModel | None:
    """If the option `model` is the user's own, return it and leave the name of its row in its place."""
    custom = options.get("model")
    if not callable(custom):
        return None
    options["model"] = CUSTOM
    return custom


def missing_module(folder: Path) -> RunFolderError:
    return RunFolderError(
        f"{folder} was trained with a module of your own, and holds its weights but no code: "
        "pass the module again as model=, from Python"
    )


def copy_of(custom: CustomModel) -> nn.Module:
    """A module that we may change, and that remembers no graph."""
    module = custom
    if callable(custom) and not isinstance(custom, nn.Module):
        _check_call(custom, (), "model must be a torch module, or a function of no arguments that makes one")
        module = custom()
    if not isinstance(module, nn.Module):
        raise SettingsError(
            f"model must be a torch module, or a function that returns one, got {type(module).__name__}"
        )
    _check_call(module.forward, ("x", "edge_index"), "model is called as model(x, edge_index)")
    try:
        module = copy_module(module)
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


def load_weights(module: nn.Module, weights: dict[str, Tensor], path: Path) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise RunFolderError(f"{path}: does not fit model. {' '.join(str(error).split())}") from error


class Start(NamedTuple):
    """How each run gets its model, and the first weights if the run's seed does not decide them."""

    new_model: Callable[[], nn.Module]
    weights: dict[str, Tensor] | None = None


def start_from(custom: CustomModel, engine: CustomEngine, folder: RunFolder | None) -> Start:
    """Try the user's model on the data, and on what the folder holds, before anything is written."""
    module = engine.materialize(copy_of(custom))
    # A resumed training keeps its first weights: the module that is passed now may be a trained one.
    initial = None
    if folder is not None:
        if saved := folder.load_best(0):
            load_weights(copy_of(module), saved.best_weights, folder.model_path(0))
        if initial := folder.load_initial():
            load_weights(module, initial, folder.initial_path)
        elif saved and isinstance(custom, nn.Module):
            raise RunFolderError(
                f"{folder.path} was begun with a function that makes new weights for each run: "
                "pass that function as model=, not a module"
            )
    if initial or isinstance(custom, nn.Module):
        return Start(partial(copy_of, module), module.state_dict())
    return Start(lambda: engine.materialize(copy_of(custom)))
