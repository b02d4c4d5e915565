"""Features that may be a pair for sources and targets, and how many targets there are."""

from typing import Any

from torch import Tensor
from torch_geometric import EdgeIndex

from fastfagcn.checks import check_count
from fastfagcn.graph.conventions import Conventions
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.features import SparseFeatures
from fastfagcn.nn.pyg.matrices import is_matrix


def declared_targets(argument: Any, conventions: Conventions) -> int | None:
    """The number of targets, if the graph argument has a size of its own that is not square."""
    if isinstance(argument, Graph):
        is_square = not argument.is_bipartite and argument.num_nodes == argument.num_targets
        return None if is_square else argument.num_targets
    sources = targets = None
    if isinstance(argument, EdgeIndex):
        sources, targets = conventions.in_row_order(argument.num_rows, argument.num_cols)
    elif is_matrix(argument) and argument.dim() >= 2:
        sources, targets = argument.size(1), argument.size(0)
    return None if sources == targets else targets


def read_sides(x: Any, edge_index: Any, size: Any, conventions: Conventions) -> tuple[Any, Any, int | None]:
    """The sources' features, the targets' or None, and the number of targets unless they are the sources.

    `x` and `size` are both in the order (sources, targets), whatever the flow.
    """
    is_pair = isinstance(x, (tuple, list))
    if is_pair and len(x) != 2:
        raise ValueError(f"x must be a tensor or a pair (x_source, x_target), got {len(x)} items")
    sources, targets = x if is_pair else (x, x)
    for features in (sources,) if targets is None else (sources, targets):
        if not isinstance(features, (Tensor, SparseFeatures)):
            raise TypeError(f"x must be a tensor or a pair of them, got {type(features).__name__}")
        if features.dim() != 2:
            raise ValueError(f"x must have shape (n, F), with no batch dimension, got {features.shape}")

    num_targets = None
    if isinstance(edge_index, Graph) and not is_pair:
        if not edge_index.is_bipartite and edge_index.num_targets != edge_index.num_nodes:
            targets, num_targets = sources[: edge_index.num_targets], edge_index.num_targets
    elif targets is None:
        num_targets = declared_targets(edge_index, conventions)
        gains_loops = conventions.self_loops and isinstance(edge_index, EdgeIndex)
        if num_targets is not None and gains_loops:  # PyG enlarges an EdgeIndex by a loop for each source
            num_targets = max(num_targets, sources.shape[0])
    elif is_pair:
        num_targets = targets.shape[0]

    if size is not None:
        _check_size(size, sources, targets)
        _, given_targets = size
        num_targets = num_targets if given_targets is None or not is_pair else given_targets
    return sources, targets, num_targets


def _check_size(size: Any, sources: Tensor, targets: Tensor | None) -> None:
    if not isinstance(size, (tuple, list)) or len(size) != 2:
        raise ValueError(f"size must be a pair (sources, targets), got {size!r}")
    for count, features, side in zip(size, (sources, targets), ("sources", "targets"), strict=True):
        if count is not None:
            check_count("size", count)
            if features is not None and features.shape[0] != count:
                raise ValueError(f"size gives {count} {side}, but x has {features.shape[0]}")
