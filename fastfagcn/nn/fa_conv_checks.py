"""The checks of `FAConv`'s arguments, which come before either path and name the argument at fault."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import FAConv as PyGFAConv
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import SparseTensor

from fastfagcn.checks import FEATURE_DTYPES, check_dense, check_device, check_number, check_scalar
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.fa_conv_edges import Edges, GraphEdges, IndexEdges
from fastfagcn.nn.fa_conv_matrices import MatrixEdges


def check_aggregation(layer_class: type[MessagePassing], aggr: object) -> None:
    if (
        aggr is None or isinstance(aggr, (list, tuple))
    ) and layer_class.aggregate is MessagePassing.aggregate:
        raise ValueError(f"aggr must be one aggregation, such as 'add' or 'mean', got {aggr!r}")


def checked_features(conv: PyGFAConv, x: Tensor) -> int:
    """Check `x` against the layer, whose lazy weights are made now, and return its dimension of nodes."""
    if isinstance(x, (tuple, list)):
        raise TypeError(
            "x must be one tensor: FAConv does not support bipartite input (x_source, x_target), "
            "so in a heterogeneous model it can only join nodes of one type"
        )
    check_dense("x", x)
    node_dim, rank = conv.node_dim, x.dim()
    if rank < 2 or not (node_dim == -2 or 0 <= node_dim < rank - 1):
        raise ValueError(
            f"x must have nodes in dimension node_dim={node_dim}, which is -2 or not negative, "
            f"and channels last, got shape {tuple(x.shape)}"
        )
    if x.dtype not in FEATURE_DTYPES:
        raise TypeError(f"x must be float32, float64, bfloat16 or float16, got {x.dtype}")
    source_scorer, target_scorer = conv._modules["att_l"], conv._modules["att_r"]
    for scorer in (source_scorer, target_scorer):
        if "_hook" in scorer.__dict__:
            scorer.initialize_parameters(scorer, (x,))
    weight = source_scorer._parameters.get("weight")  # absent if parametrised, when reading it has effects
    if weight is not None:
        if x.shape[-1] != weight.shape[-1]:
            raise ValueError(
                f"x must have the layer's {weight.shape[-1]} channels, got shape {tuple(x.shape)}"
            )
        if x.device != weight.device:
            raise ValueError(f"x is on {x.device}, but the layer is on {weight.device}")
        if x.dtype is not weight.dtype and not torch.is_autocast_enabled(x.device.type):
            raise TypeError(
                f"x has dtype {x.dtype}, but the layer has {weight.dtype}: cast one, or use autocast"
            )
    return node_dim


def read_edges(
    conv: PyGFAConv, argument: Any, edge_weight: Tensor | None, num_nodes: int, device: torch.device | None
) -> Edges:
    """Check the graph arguments, which must be on `device` if there is one, and apply the layer's options."""
    normalize = bool(conv.normalize)
    self_loops, reverse = normalize and bool(conv.add_self_loops), conv.flow == "target_to_source"
    if normalize and edge_weight is not None:
        raise ValueError(
            "edge_weight needs normalize=False; to have weights normalised, pass "
            "fastfagcn.Graph(edge_index, num_nodes, edge_weight) as edge_index"
        )
    edges: Edges
    if isinstance(argument, Tensor) and argument.layout is torch.strided:
        edges = IndexEdges(argument, edge_weight, num_nodes, self_loops, normalize, reverse)
    elif not isinstance(argument, (Graph, Tensor, SparseTensor)):
        raise TypeError(
            f"edge_index must be a tensor, a SparseTensor or a Graph, got {type(argument).__name__}"
        )
    elif reverse:
        raise ValueError(
            "flow='target_to_source' needs edge_index as (2, E): reverse a sparse matrix or Graph yourself"
        )
    elif isinstance(argument, Graph):
        if argument.device != device:
            raise ValueError(
                f"x is on {device}, but edge_index is a Graph on {argument.device}: use graph.to(device)"
            )
        return GraphEdges(argument, edge_weight, num_nodes, self_loops, normalize)
    else:
        edges = MatrixEdges(argument, edge_weight, num_nodes, self_loops, normalize)
    if device is not None:
        check_device("edge_index", edges.tensors[-1], device)
    return edges


def checked_residual(
    eps: float | Tensor, x_0: Tensor | None, x: Tensor, node_dim: int, edges: Edges
) -> tuple[Tensor | None, torch.dtype]:
    """`x_0` in the output's shape and dtype, or None if it is not read, and that dtype."""
    dtype = x.dtype if edges.weights is None else _promoted(x.dtype, edges.weights)
    if isinstance(eps, Tensor):
        check_scalar("eps", eps, eps.device)
        dtype = _promoted(dtype, eps)
    else:
        check_number("eps", eps)
        if eps == 0:
            return None, dtype
    if x_0 is None:
        raise TypeError("x_0 must be a tensor unless eps is the number 0, got None")
    check_dense("x_0", x_0)
    if x_0.is_complex():
        raise TypeError(f"x_0 must be real, got {x_0.dtype}")
    check_device("x_0", x_0, x.device)
    shape = x.shape if edges.num_targets is None else x.narrow(node_dim, 0, edges.num_targets).shape
    if x_0.shape != shape:
        sizes = zip(reversed(x_0.shape), reversed(shape), strict=False)
        if x_0.dim() > len(shape) or any(size != 1 and size != wanted for size, wanted in sizes):
            raise ValueError(
                f"x_0 must broadcast to the output's shape {tuple(shape)}, got {tuple(x_0.shape)}"
            )
        dtype = _promoted(dtype, x_0)
        return x_0.to(dtype).expand(shape), dtype
    if x_0.dtype is dtype:
        return x_0, dtype
    dtype = _promoted(dtype, x_0)
    return x_0.to(dtype), dtype


def _promoted(dtype: torch.dtype, other: Tensor) -> torch.dtype:
    """Torch's rule, by which neither integers nor scalars widen a floating-point tensor."""
    return torch.promote_types(dtype, other.dtype) if other.dim() else dtype
