"""Node features as a layer takes them: their checks, the dense work on them, and batch dimensions."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import UninitializedParameter
from torch_geometric.nn import MessagePassing

from fastfagcn.checks import FEATURE_DTYPES, check_dense
from fastfagcn.nn.features import SparseFeatures, check_fits
from fastfagcn.nn.pyg.fusing import first_changed_module


def check_features(x: Tensor, node_dim: int) -> None:
    if isinstance(x, (tuple, list)):
        raise TypeError(
            "x must be one tensor: this layer does not support bipartite input (x_source, x_target), "
            "so in a heterogeneous model it can only join nodes of one type"
        )
    if not isinstance(x, Tensor) or x.layout is not torch.strided or x.dtype not in FEATURE_DTYPES:
        check_dense("x", x)
        raise TypeError(f"x must be float32, float64, bfloat16 or float16, got {x.dtype}")
    if x.dim() < 2 or not (node_dim == -2 or 0 <= node_dim < x.dim() - 1):
        raise ValueError(
            f"x must have nodes in dimension node_dim={node_dim}, which is -2 or not negative, "
            f"and channels last, got shape {tuple(x.shape)}"
        )


def check_input(layer: MessagePassing, linear: str, name: str, x: Tensor) -> None:
    """Check the argument `name`, which may be sparse, against the layer's submodule `linear`."""
    if not isinstance(x, (Tensor, SparseFeatures)):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    # A changed module may take anything, and keep its weight elsewhere until it is called.
    if first_changed_module(layer, (linear,)) is None:
        weight = getattr(layer, linear).weight
        if type(weight) is not UninitializedParameter:
            check_fits(name, x, weight)


def project(layer: MessagePassing, linear: str, x: Tensor) -> Tensor:
    """Call the layer's submodule `linear` on the features."""
    check_input(layer, linear, "x", x)
    return getattr(layer, linear)(x)


def add_term(out: Tensor, term: Tensor, overwrite: bool) -> Tensor:
    """out + term. Overwriting `out` spares the memory, and the time to fault it in."""
    fits = overwrite and torch.promote_types(out.dtype, term.dtype) is out.dtype
    return out.add_(term) if fits else out + term


def broadcasts(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    if len(shape) > len(wanted):
        return False
    sizes = zip(shape, wanted[len(wanted) - len(shape) :], strict=True)
    return not any(size != 1 and size != other for size, other in sizes)


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    """`x.movedim`, without the view and its backward step if nothing would move."""
    return x if (source - destination) % x.dim() == 0 else x.movedim(source, destination)


def over_batch(function: Callable[[Tensor], Tensor], node_dim: int, x: Tensor) -> Tensor:
    """Call `function` on each (n, F) matrix of `x`, and arrange the results like x."""
    if x.dim() == 2:
        return function(x)
    batch = x.movedim(node_dim, -2)
    shape, matrices = batch.shape[:-2], batch.flatten(0, -3)
    # An empty batch needs one call for the results' shape.
    results = torch.stack([function(matrix) for matrix in matrices.unbind() or [matrices.sum(0)]])
    return results[: shape.numel()].unflatten(0, shape).movedim(-2, node_dim)
