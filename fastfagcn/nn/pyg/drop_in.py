"""The base class of the drop-in layers."""

import warnings
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from fastfagcn._compat import CACHED_SPARSE_TENSOR, CACHED_TENSOR, MESSAGE_PASSING_STEPS, GeneralPropagate
from fastfagcn.checks import accumulator_dtype
from fastfagcn.kernels.backends import choose_backend
from fastfagcn.nn.pyg.edges import Edges
from fastfagcn.nn.pyg.fusing import Path, obstacle_to_fusing, overrides_a_step, stock_methods
from fastfagcn.nn.pyg.kept_graph import KeptGraph

_STEPS = (*MESSAGE_PASSING_STEPS, "update", "edge_updater")


class UnfusedGraph(NamedTuple):
    """A graph for PyG's own message passing."""

    edge_index: Tensor  # sources and targets, loops included
    weights: Tensor  # in the dtype that the messages should have
    in_given_form: Any
    num_targets: int | None
    is_widened: bool  # whether that dtype is float32 or wider, whatever the features have


class DropIn(GeneralPropagate, MessagePassing):
    """What a fused layer adds to PyG's. A layer lists this base first, and PyG's class second."""

    pyg_class: ClassVar[type[MessagePassing]]
    fused_modules: ClassVar[tuple[str, ...]] = ("aggr_module",)  # submodules that the kernels stand in for
    stock_steps: ClassVar[dict[str, Any]]
    backend: str | None = None

    # PyG generates these two for TorchScript, and swaps them for explainers, since they ignore edge masks.
    # A subclass would inherit the wrong ones, so a drop-in always uses the general methods.
    propagate = MessagePassing.propagate
    edge_updater = MessagePassing.edge_updater

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "pyg_class" in vars(cls):
            cls.stock_steps = stock_methods(cls, _STEPS)

    def __init__(self, *args: Any, backend: str | None, **kwargs: Any) -> None:
        aggr = kwargs.get("aggr", "add")
        aggregates_itself = type(self).aggregate is not MessagePassing.aggregate
        if (aggr is None or isinstance(aggr, (list, tuple))) and not aggregates_itself:
            raise ValueError(f"aggr must be one aggregation, such as 'add' or 'mean', got {aggr!r}")
        super().__init__(*args, **kwargs)
        self.backend = backend

    def which_path(self, x: Tensor) -> Path:
        """Whether a call with features `x` would be fused here and now, and why. The graph plays no part.

        >>> from fastfagcn import FAConv
        >>> FAConv(8, aggr="max").which_path(torch.ones(3, 8))
        Path(fused=False, reason="aggr='max' is not a plain sum")
        """
        obstacle = obstacle_to_fusing(self, x)
        if obstacle is None:
            return Path(True, f"the {choose_backend(self.backend, x.device)} kernels apply")
        return Path(False, obstacle)

    def _unfused_graph(self, edges: Edges, dtype: torch.dtype) -> UnfusedGraph:
        """Messages are float32 or wider, unless the user's methods or parameters would receive them."""
        index, weights = edges.explicit(accumulator_dtype(dtype))
        is_widened = not overrides_a_step(self) and not list(self.aggr_module.parameters())
        weights = weights if is_widened else weights.to(dtype)
        in_given_form = edges.in_given_form(index, weights.detach())
        return UnfusedGraph(index, weights, in_given_form, edges.num_targets, is_widened)

    @property
    def decomposed_layers(self) -> int:
        """Always 1: a value given for this hint to save memory is ignored."""
        return 1

    @decomposed_layers.setter
    def decomposed_layers(self, _: int) -> None:
        pass

    def _set_explain(self, explain: bool | None) -> None:
        """PyG's setter, without its swap of `propagate`."""
        assigned = self.__dict__.get("propagate")
        MessagePassing.explain.fset(self, explain)
        self.__dict__.pop("propagate", None)
        if assigned is not None:
            self.propagate = assigned

    explain = MessagePassing.explain.setter(_set_explain)

    def __prepare_scriptable__(self) -> torch.nn.Module:
        """TorchScript cannot call the kernels, so it is given PyG's layer with the same state."""
        if "pyg_class" not in vars(type(self)):  # a user's subclass would lose its own methods
            return self
        warnings.warn(
            "torch.jit.script replaces fastfagcn's layer by PyG's, in the original model too: "
            "use torch.compile or torch.export, or call fastfagcn.accelerate on the original again",
            stacklevel=2,
        )
        twin = object.__new__(self.pyg_class)
        MessagePassing.__init__(twin)  # generates PyG's scriptable methods, and draws no weights
        vars(twin).update(vars(self), inspector=twin.inspector)
        for attribute in (CACHED_TENSOR, CACHED_SPARSE_TENSOR):
            if isinstance(kept := getattr(self, attribute, None), KeptGraph):
                setattr(twin, attribute, kept.as_pyg_cache())
        return twin
