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

    edges: Edges
    edge_index: Tensor  # sources and targets, loops included
    weights: Tensor  # in the dtype that the messages should have
    is_widened: bool  # whether that dtype is float32 or wider, whatever the features have

    def in_given_form(self) -> Any:
        return self.edges.in_given_form(self.edge_index, self.weights)

    def size(self) -> tuple[int, int] | None:
        """The `size` for `propagate`, which follows the rows of the given `edge_index`."""
        sources, targets = self.edges.conventions.num_nodes, self.edges.num_targets
        if targets is None:
            return None
        return (targets, sources) if self.edges.conventions.reverse else (sources, targets)

    def widen(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.weights.dtype) if self.is_widened else tensor


class DropIn(GeneralPropagate, MessagePassing):
    """What a fused layer adds to PyG's. A layer lists this base first, and PyG's class second."""

    pyg_class: ClassVar[type[MessagePassing]]
    takes_several_aggregations: ClassVar[bool] = True
    fused_modules: tuple[str, ...] = ("aggr_module",)  # submodules that the kernels stand in for
    stock_steps: ClassVar[dict[str, Any]]
    backend: str | None = None

    # PyG generates this for TorchScript, and swaps it for explainers, since it ignores edge masks.
    # A subclass would inherit the wrong one, so a drop-in always uses the general method.
    propagate = MessagePassing.propagate

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "pyg_class" in vars(cls):
            cls.stock_steps = stock_methods(cls, _STEPS)

    def __init__(self, *args: Any, backend: str | None, **kwargs: Any) -> None:
        aggr = kwargs.get("aggr", "add")
        aggregates_itself = type(self).aggregate is not MessagePassing.aggregate
        is_refused_list = isinstance(aggr, (list, tuple)) and not self.takes_several_aggregations
        if (aggr is None or is_refused_list) and not aggregates_itself:
            raise ValueError(f"aggr must be one aggregation, such as 'add' or 'mean', got {aggr!r}")
        super().__init__(*args, **kwargs)
        self.backend = backend
        if isinstance(normalize := getattr(self, "normalize", None), str):  # which PyG would take for True
            raise ValueError(f"a layer's normalize must be True or False, got {normalize!r}: use aggr='mean'")

    def which_path(self, x: Tensor | tuple[Tensor, Tensor | None]) -> Path:
        """Whether a call with features `x` would be fused here and now, and why. The graph plays no part.

        >>> from fastfagcn import FAConv
        >>> FAConv(8, aggr="max").which_path(torch.ones(3, 8))
        Path(fused=False, reason="aggr='max' is not a plain sum")
        """
        x = x if isinstance(x, Tensor) else x[0]
        obstacle = obstacle_to_fusing(self, x)
        if obstacle is None:
            return Path(True, f"the {choose_backend(self.backend, x.device)} kernels apply")
        return Path(False, obstacle)

    def _unfused_graph(self, edges: Edges, dtype: torch.dtype) -> UnfusedGraph:
        """Messages are float32 or wider, unless the user's methods or parameters would receive them."""
        index, weights = edges.explicit(accumulator_dtype(dtype))
        is_widened = not overrides_a_step(self) and not list(self.aggr_module.parameters())
        return UnfusedGraph(edges, index, weights if is_widened else weights.to(dtype), is_widened)

    @torch.compiler.disable
    def _convolve_uncompiled(self, *arguments: Any) -> Any:
        """For sparse matrices, which torch.compile cannot follow. `_convolve` is a layer's whole call."""
        return self._convolve(*arguments)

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
