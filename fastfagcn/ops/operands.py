"""What the sparse ops share: checking features against a graph, and a graph's part in an op's arguments."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfagcn import checks
from fastfagcn.checks import MAX_WIDTH, accumulator_dtype
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.backends import choose_backend
from fastfagcn.kernels.layout import MAX_SIZE, Layout
from fastfagcn.ops.graph_handle import AnyLayout
from fastfagcn.reference.dropout import dropout_factors


def graph_operands(
    name: str,
    x: Tensor,
    graph: Graph,
    dropout: float,
    backend: str | None,
    heads: int = 1,
    is_plain: bool = False,
) -> tuple[AnyLayout, Tensor | None, str, Tensor | None]:
    """The layout, weights, backend and dropout seed of a call that gathers `x`. Its plan checks the sizes."""
    if not (isinstance(graph, Graph) and isinstance(x, Tensor) and x.dim() > 1):
        check_graph(graph)
        checks.check_matrix(name, x, graph.num_nodes)
    backend, seed = choose_backend(backend, x.device), None
    if type(dropout) is not float or dropout:
        checks.check_probability("dropout", dropout)
        seed = dropout_seed(dropout, x.device)
    layout, weights = graph.operands(x, heads, is_plain and backend == "cpu")
    return layout, weights, backend, seed


def dropout_seed(dropout: float, device: torch.device) -> Tensor | None:
    """A tensor from torch's generator, so that seeding, checkpointing and CUDA-graph replay all work."""
    return torch.randint(2**62, (1,), device=device) if dropout > 0 else None


def check_graph(graph: object) -> None:
    if not isinstance(graph, Graph):
        is_sparse = isinstance(graph, Tensor) and graph.layout is not torch.strided
        advice = "Graph.from_sparse(matrix)" if is_sparse else "Graph(edge_index, num_nodes)"
        raise TypeError(f"graph must be a Graph, got {type(graph).__name__}: use {advice}")


def check_one_kind_of_node(graph: Graph) -> None:
    """For an op that reads a target's own features among those of the sources."""
    if graph.is_bipartite:
        raise ValueError(
            "graph is bipartite, so its targets have no features here: use gated_aggregate or spmm"
        )


def check_on_nodes(
    name: str, x: Tensor, graph: Graph | AnyLayout, *, of_targets: bool = False, batched: bool = False
) -> None:
    """Require one row for each node, or for each target, that the kernels can reach."""
    checks.check_matrix(name, x, graph.num_targets if of_targets else graph.num_nodes, batched=batched)
    _check_reach(name, x, graph)


def check_heads(name: str, x: Tensor, rows: int, graph: Graph | AnyLayout) -> None:
    """Require (rows, H, C), or (rows, C) for one head, that the kernels can reach."""
    checks.check_dense(name, x)
    if x.dim() not in (2, 3) or x.shape[0] != rows:
        raise ValueError(f"{name} must have shape ({rows}, H, C) or ({rows}, C), got {tuple(x.shape)}")
    checks.check_floating(name, x)
    _check_reach(name, x, graph, count_heads(x))


def count_heads(x: Tensor) -> int:
    return x.shape[1] if x.dim() == 3 else 1


def _check_reach(name: str, x: Tensor, graph: Graph | AnyLayout, heads: int | None = None) -> None:
    """Require features on the graph's device, whose channels and rows the kernels can number with 32 bits."""
    if x.device != graph.device:
        raise ValueError(f"{name} is on {x.device}, but graph is on {graph.device}: use graph.to(device)")
    if (channels := x.shape[-1] if heads is None else heads * x.shape[-1]) > MAX_WIDTH:
        raise ValueError(f"{name} has {channels:,} channels, but at most {MAX_WIDTH:,} are supported")
    # Comparing a symbolic size would add a guard to the compiled program, so its op checks as it runs.
    if x.dim() > 2 and not torch.compiler.is_compiling():
        copies = math.prod(x.shape[:-2]) if heads is None else heads
        for rows in (copies * graph.num_nodes, copies * graph.num_targets):
            if rows > MAX_SIZE:
                raise ValueError(f"{name} has {rows:,} rows in all, but at most {MAX_SIZE:,} are supported")


def widened_like_sums(name: str, parameter: Tensor, x: Tensor) -> Tensor:
    """A parameter in the dtype of x's sums, if it may be cast to that. If not, `check_like` says so."""
    if not isinstance(parameter, Tensor):
        checks.check_dense(name, parameter)
    if parameter.dtype is (dtype := accumulator_dtype(x.dtype)):
        return parameter
    is_autocast = parameter.is_floating_point() and torch.is_autocast_enabled(x.device.type)
    return parameter.to(dtype) if parameter.dtype is x.dtype or is_autocast else parameter


def check_like(
    name: str, tensor: Tensor, shape: Sequence[int], x: Tensor, of_sums: bool = False, hint: str = ""
) -> None:
    """Require a dense tensor of this shape on x's device, in x's dtype or in that of its sums."""
    checks.check_dense(name, tensor)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}{hint}, got {tuple(tensor.shape)}")
    if tensor.dtype is not (dtype := accumulator_dtype(x.dtype) if of_sums else x.dtype):
        allowed = dtype if x.dtype is dtype else f"{x.dtype} or {dtype}"
        raise TypeError(f"{name} must have dtype {allowed} to match the features, got {tensor.dtype}")
    checks.check_device(name, tensor, x.device)


def check_graph_operands(call: Any, x: Tensor, weights: Tensor | None) -> None:
    """Require what `graph_operands` gave to suit `x`. A traced program can be run on other features."""
    choose_backend(call.backend, x.device)
    if call.seed is not None:
        checks.check_vector("the dropout seed", call.seed, 1, x.device, "call")
    if weights is not None:
        if (count := weights.numel()) != (edges := call.graph.num_edges):  # Trained ones can be resized.
            raise ValueError(f"edge_weight has {count} values, but the graph has {edges} edges")
        check_like("edge_weight", weights, (edges,), x, of_sums=True)


def check_edge_heads(name: str, graph: AnyLayout, heads: int) -> None:
    """The kernels number the heads of all edges with 32 bits. Only a prepared graph has a count to test."""
    if isinstance(graph, Layout) and not torch.compiler.is_compiling() and graph.num_edges * heads > MAX_SIZE:
        raise ValueError(
            f"{name} has {graph.num_edges * heads:,} values, but at most {MAX_SIZE:,} are supported"
        )


def check_trained(call: Any) -> None:
    if not call.for_training:
        raise RuntimeError("this op was traced with no input requiring a gradient, so it cannot be trained")


def explicit_edges(call: Any, weights: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
    """A call's graph as the reference takes it: `edge_index`, and each edge's whole weight, (..., E)."""
    edge_index, scales = call.graph.list_weighted_edges(accumulator_dtype(x.dtype))
    weights = scales if weights is None else scales * weights
    return edge_index, with_dropout(call, weights.expand(*x.shape[:-2], -1))


def with_dropout(call: Any, weights: Tensor) -> Tensor:
    """Drops what the kernels do, which number the entries of (..., E) or of (E, heads) in order."""
    if call.seed is None:
        return weights
    return weights * dropout_factors(weights.numel(), call.seed, call.dropout, weights.dtype).view_as(weights)
