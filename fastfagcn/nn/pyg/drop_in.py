"""The base class of the drop-in layers, and the steps of a call that they share."""

import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from fastfagcn._compat import CACHED_TENSOR, MESSAGE_PASSING_STEPS, GeneralPropagate
from fastfagcn.checks import accumulator_dtype
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.backends import choose_backend
from fastfagcn.nn.pyg.edges import Edges, GraphEdges, IndexEdges, Reading
from fastfagcn.nn.pyg.fusing import Path, obstacle_to_fusing, overrides_a_step, stock_methods
from fastfagcn.nn.pyg.kept_graph import KeptGraph, edges_to_use, keep
from fastfagcn.nn.pyg.matrices import MatrixEdges, is_matrix

_STEPS = (*MESSAGE_PASSING_STEPS, "update", "edge_updater")


class DropIn(GeneralPropagate, MessagePassing):
    """What a fused layer adds to PyG's. A layer lists this base first, and PyG's class second.

    Its `forward` does the dense work, and passes the rest to `_convolve`. That calls the layer's `_fused` or
    `_unfused` with the features to gather, the `Edges`, the dtype of PyG's result, and any further arguments.
    """

    pyg_class: ClassVar[type[MessagePassing]]
    takes_several_aggregations: ClassVar[bool] = True
    uses_weights: ClassVar[bool] = True  # whether those in a matrix or a Graph count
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

    def _convolve(
        self, x: Tensor, graph: Any, weights: Tensor | None, reading: Reading, dtype: torch.dtype, *rest: Any
    ) -> Any:
        """Read the graph, prefer a kept one, pass the messages fused or not, and keep the graph.

        `dtype` is that of the weights that PyG's layer makes if it is given none.
        """
        is_index = isinstance(graph, Tensor) and graph.layout is torch.strided
        offered = IndexEdges(graph, weights, reading) if is_index else self._read(graph, weights, reading)
        # PyG keeps only what it normalises, and a `Graph` is prepared already.
        may_keep = offered.conventions.normalize and type(offered) is not GraphEdges
        edges = edges_to_use(self, offered, x) if may_keep else offered
        if edges.device != x.device:
            raise ValueError(f"edge_index is on {edges.device}, but x is on {x.device}: move it with .to()")
        dtype = offered.weight_dtype or dtype
        dtype = dtype if dtype is x.dtype else torch.promote_types(x.dtype, dtype)
        pass_messages = self._fused if obstacle_to_fusing(self, x) is None else self._unfused
        out = pass_messages(x, edges, dtype, *rest)
        if may_keep and self.cached and edges is offered:  # last, so that a failed call keeps nothing
            keep(self, offered, x)
        return out

    _convolve_uncompiled = torch.compiler.disable(_convolve)  # torch.compile cannot follow a sparse matrix

    def _read(self, graph: Any, weights: Tensor | None, reading: Reading) -> Edges:
        """Check an `edge_index` that is not a dense tensor."""
        if not (isinstance(graph, Graph) or is_matrix(graph)):
            raise TypeError(f"edge_index must be a tensor, a matrix or a Graph, got {type(graph).__name__}")
        if self.flow == "target_to_source":
            raise ValueError("flow='target_to_source' needs a (2, E) edge_index: reverse others yourself")
        if isinstance(graph, Graph):
            return GraphEdges(graph if self.uses_weights else graph.without_weights(), weights, reading)
        return MatrixEdges(graph, weights, reading, self.uses_weights)

    def _explicit(self, edges: Edges, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The final edges and weights for PyG's own message passing. Messages take the weights' dtype.

        That is float32 or wider, unless the user's methods or parameters would receive them.
        """
        index, weights = edges.explicit(accumulator_dtype(dtype))
        is_users = overrides_a_step(self) or list(self.aggr_module.parameters())
        return index, weights.to(dtype) if is_users else weights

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
        if isinstance(kept := getattr(self, CACHED_TENSOR, None), KeptGraph):
            setattr(twin, CACHED_TENSOR, kept.as_pyg_cache())
        return twin
