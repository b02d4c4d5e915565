"""What the sparse ops share: checking features against a graph, and a graph's part in an op's arguments."""

from typing import Protocol

import torch
from torch import Tensor

from fastfagcn.checks import MAX_WIDTH, accumulator_dtype, check_device, check_matrix
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.backends import choose_backend
from fastfagcn.ops.graph_handle import AnyLayout
from fastfagcn.reference.dropout import dropout_factors


class SparseCall(Protocol):
    """The fields that the calls of all sparse ops have."""

    @property
    def graph(self) -> AnyLayout: ...
    @property
    def seed(self) -> Tensor | None: ...
    @property
    def dropout(self) -> float: ...
    @property
    def backend(self) -> str: ...


def check_graph(graph: object) -> None:
    if not isinstance(graph, Graph):
        raise TypeError(
            f"graph must be a Graph, got {type(graph).__name__}: use Graph(edge_index, num_nodes)"
        )


def check_features(name: str, x: Tensor, graph: Graph | AnyLayout, *, of_targets: bool = False) -> None:
    """Require one row for each node, or for each target, on the graph's device."""
    check_matrix(name, x, graph.num_targets if of_targets else graph.num_nodes)
    if x.device != graph.device:
        raise ValueError(f"{name} is on {x.device}, but graph is on {graph.device}: use graph.to(device)")
    if x.shape[-1] > MAX_WIDTH:
        raise ValueError(f"{name} has {x.shape[-1]:,} channels, but at most {MAX_WIDTH:,} are supported")


def widened_like_sums(parameter: Tensor, x: Tensor) -> Tensor:
    """A parameter in the dtype of x's sums, if it may be cast to that. If not, `check_like_sums` says so."""
    dtype = accumulator_dtype(x.dtype)
    if not isinstance(parameter, Tensor) or parameter.dtype is dtype:
        return parameter
    is_autocast = parameter.is_floating_point() and torch.is_autocast_enabled(x.device.type)
    return parameter.to(dtype) if parameter.dtype is x.dtype or is_autocast else parameter


def check_like_sums(name: str, parameter: Tensor, x: Tensor) -> None:
    check_device(name, parameter, x.device)
    if parameter.dtype is not (dtype := accumulator_dtype(x.dtype)):
        allowed = dtype if x.dtype is dtype else f"{x.dtype} or {dtype}"
        raise TypeError(f"{name} must have dtype {allowed} to match the features, got {parameter.dtype}")


def check_replay(call: SparseCall, x: Tensor, weights: Tensor | None) -> None:
    """Require what was derived from the features while tracing to suit the features `x` of this run."""
    choose_backend(call.backend, x.device)
    if call.seed is not None:
        check_device("the dropout seed", call.seed, x.device)
    if weights is not None:
        check_like_sums("edge_weight", weights, x)


def backend_for(backend: str | None, x: Tensor) -> str:
    backend = choose_backend(backend, x.device)
    return "reference" if x.shape[-1] == 0 else backend


def draw_seed(dropout: float, device: torch.device) -> Tensor | None:
    """A tensor from torch's generator, so that seeding, checkpointing and CUDA-graph replay all work."""
    return torch.randint(2**62, (1,), device=device) if dropout > 0 else None


def explicit_edges(call: SparseCall, weights: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
    """A call's graph as the reference takes it: `edge_index`, and each edge's whole weight."""
    dtype = accumulator_dtype(x.dtype)
    edge_index, factors = call.graph.list_weighted_edges(dtype)
    if call.seed is not None:
        factors = factors * dropout_factors(edge_index.shape[1], call.seed, call.dropout, dtype)
    return edge_index, factors if weights is None else factors * weights
