"""What the sparse ops share: checking features against a graph, and a graph's part in an op's arguments."""

import math
from typing import Protocol

import torch
from torch import Tensor

from fastfagcn.checks import MAX_WIDTH, accumulator_dtype, check_device, check_matrix
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.backends import choose_backend
from fastfagcn.kernels.layout import MAX_SIZE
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


def check_one_kind_of_node(graph: Graph) -> None:
    """For an op that reads a target's own features among those of the sources."""
    if graph.is_bipartite:
        raise ValueError(
            "graph is bipartite, so its targets have no features here: use gated_aggregate or spmm"
        )


def check_features(
    name: str, x: Tensor, graph: Graph | AnyLayout, *, of_targets: bool = False, batched: bool = False
) -> None:
    """Require one row for each node, or for each target, on the graph's device."""
    check_matrix(name, x, graph.num_targets if of_targets else graph.num_nodes, batched=batched)
    check_placement(name, x, graph)
    if x.dim() > 2:
        check_rows(name, graph, copies=math.prod(x.shape[:-2]))


def check_placement(name: str, x: Tensor, graph: Graph | AnyLayout, heads: int = 1) -> None:
    """Require features that the kernels can reach: on the graph's device, and not too wide."""
    if x.device != graph.device:
        raise ValueError(f"{name} is on {x.device}, but graph is on {graph.device}: use graph.to(device)")
    if (channels := heads * x.shape[-1]) > MAX_WIDTH:
        raise ValueError(f"{name} has {channels:,} channels, but at most {MAX_WIDTH:,} are supported")


def check_rows(name: str, graph: Graph | AnyLayout, copies: int) -> None:
    """The kernels number the rows of all `copies`, a batch's matrices or the heads, with 32 bits."""
    if (
        torch.compiler.is_compiling()
    ):  # A test would bound a dynamic size. The registered op makes it instead.
        return
    for rows in (copies * graph.num_nodes, copies * graph.num_targets):
        if rows > MAX_SIZE:
            raise ValueError(f"{name} has {rows:,} rows in all, but at most {MAX_SIZE:,} are supported")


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


def draw_seed(dropout: float, device: torch.device) -> Tensor | None:
    """A tensor from torch's generator, so that seeding, checkpointing and CUDA-graph replay all work."""
    return torch.randint(2**62, (1,), device=device) if dropout > 0 else None


def explicit_edges(call: SparseCall, weights: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
    """A call's graph as the reference takes it: `edge_index`, and each edge's whole weight, (..., E)."""
    edge_index, scales = call.graph.list_weighted_edges(accumulator_dtype(x.dtype))
    weights = scales if weights is None else scales * weights
    return edge_index, with_dropout(call, weights.expand(*x.shape[:-2], -1))


def with_dropout(call: SparseCall, weights: Tensor) -> Tensor:
    """Drops what the kernels do, which number the entries of (..., E) or of (E, heads) in order."""
    if call.seed is None:
        return weights
    return weights * dropout_factors(weights.numel(), call.seed, call.dropout, weights.dtype).view(
        weights.shape
    )
