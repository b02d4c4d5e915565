"""What the sparse ops share: checking features against a graph, and the graph's flat form."""

import torch
from torch import Tensor

from fastfagcn.checks import (
    MAX_WIDTH,
    accumulator_dtype,
    check_dense,
    check_device,
    check_matrix,
    check_scalar,
)
from fastfagcn.graph.adjacency import list_edges
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.backends import choose_backend
from fastfagcn.kernels.interface import PATTERN_ARRAYS
from fastfagcn.ops.dispatch import PLAIN_TYPES, needs_reference
from fastfagcn.reference.dropout import dropout_factors


def check_graph(graph: object) -> None:
    if not isinstance(graph, Graph):
        raise TypeError(
            f"graph must be a Graph, got {type(graph).__name__}: use Graph(edge_index, num_nodes)"
        )


def check_features(name: str, x: Tensor, graph: Graph, *, of_targets: bool = False) -> None:
    """Require one row for each node, or for each target, on the graph's device."""
    check_graph(graph)
    check_matrix(name, x, graph.num_targets if of_targets else graph.num_nodes)
    if x.device != graph.device:
        raise ValueError(f"{name} is on {x.device}, but graph is on {graph.device}: use graph.to(device)")
    if x.shape[1] > MAX_WIDTH:
        raise ValueError(f"{name} has {x.shape[1]:,} channels, but at most {MAX_WIDTH:,} are supported")


def checked_gate(x: Tensor, graph: Graph, gate: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Check the arguments of a gated op, and return the gate and the bias in the accumulator's dtype."""
    check_features("x", x, graph)
    if graph.num_targets > graph.num_nodes:
        raise ValueError(
            f"graph has {graph.num_targets} targets, but only {graph.num_nodes} nodes have features"
        )
    check_dense("gate", gate)
    if gate.shape != (2, x.shape[1]):
        raise ValueError(f"gate must have shape (2, {x.shape[1]}) to match x, got {tuple(gate.shape)}")
    check_device("gate", gate, x.device)
    if bias is not None:
        check_scalar("bias", bias, x.device)
        bias = _as_accumulator("bias", bias, x)
    return _as_accumulator("gate", gate, x), bias


def _as_accumulator(name: str, parameter: Tensor, x: Tensor) -> Tensor:
    dtype = accumulator_dtype(x.dtype)
    if parameter.dtype is dtype:
        return parameter
    if parameter.dtype is not x.dtype and not (
        torch.is_autocast_enabled(x.device.type) and parameter.is_floating_point()
    ):
        allowed = dtype if x.dtype is dtype else f"{x.dtype} or {dtype}"
        raise TypeError(f"{name} must have dtype {allowed} to match x, got {parameter.dtype}")
    return parameter.to(dtype)


def recheck_operands(x: Tensor, arrays: list[Tensor], backend: str, **sums: Tensor | None) -> None:
    """Require the graph and the backend to suit x, and each of `sums` to be in the accumulator's dtype."""
    check_matrix("x", x)
    check_device("graph", arrays[0], x.device)
    choose_backend(backend, x.device)
    for name, tensor in sums.items():
        if tensor is not None:
            check_device(name, tensor, x.device)
            if tensor.dtype is not accumulator_dtype(x.dtype):
                raise TypeError(f"x has dtype {x.dtype}, but {name} was traced in {tensor.dtype}")


def backend_for(backend: str | None, x: Tensor) -> str:
    backend = choose_backend(backend, x.device)
    return "reference" if needs_reference() or x.shape[1] == 0 else backend


def graph_operands(graph: Graph, x: Tensor, backend: str) -> tuple[Tensor | None, list[Tensor], list[int]]:
    """The weights and flat form for a gather of `x`. An eager kernel call counts towards tuning the graph."""
    counted = backend != "reference" and not torch.compiler.is_compiling() and type(x) in PLAIN_TYPES
    return graph.operands(accumulator_dtype(x.dtype), x.shape[1] * x.element_size() if counted else 0)


def draw_seed(dropout: float, device: torch.device) -> Tensor | None:
    """A tensor from torch's generator, so that seeding, checkpointing and CUDA-graph replay all work."""
    return torch.randint(2**62, (1,), device=device) if dropout > 0 else None


def explicit_edges(
    weights: Tensor | None, seed: Tensor | None, arrays: list[Tensor], dropout: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The flat form as the reference takes it: `edge_index`, and each edge's whole weight."""
    edge_index = list_edges(*arrays[:3])
    dtype = accumulator_dtype(dtype)
    factors = torch.ones_like(edge_index[0], dtype=dtype)
    if len(arrays) > PATTERN_ARRAYS:
        target_scale, source_scale = arrays[PATTERN_ARRAYS:]
        factors = (target_scale[edge_index[1]] * source_scale[edge_index[0]]).to(dtype)
    if seed is not None:
        factors = factors * dropout_factors(edge_index.shape[1], seed, dropout, dtype)
    return edge_index, factors if weights is None else factors * weights
