"""Features that may be a pair for sources and targets, and how many targets there are."""

from typing import Any, NamedTuple

from torch import Tensor

from fastfagcn.checks import check_count
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.pyg.reading import declared_targets, is_matrix


class Sides(NamedTuple):
    """The features of both ends. For one kind of node, `targets` is `sources` itself."""

    sources: Tensor
    targets: Tensor | None
    num_targets: int | None  # None if the targets are the sources


def read_sides(x: Any, edge_index: Any, size: Any, reverse: bool, self_loops: bool) -> Sides:
    """Check `x` and `size`, which are both in the order (sources, targets), whatever the flow."""
    is_pair = isinstance(x, (tuple, list))
    if is_pair and len(x) != 2:
        raise ValueError(f"x must be a tensor or a pair (x_source, x_target), got {len(x)} items")
    sources, targets = x if is_pair else (x, x)
    for features in (sources,) if targets is None else (sources, targets):
        if not isinstance(features, Tensor):
            raise TypeError(f"x must be a tensor or a pair of them, got {type(features).__name__}")
        if features.dim() != 2:
            raise ValueError(
                f"x must have shape (n, F), with no batch dimension, got {tuple(features.shape)}"
            )

    num_targets = None
    if isinstance(edge_index, Graph) and not is_pair:
        if not edge_index.is_bipartite and edge_index.num_targets != edge_index.num_nodes:
            targets, num_targets = sources[: edge_index.num_targets], edge_index.num_targets
    elif targets is None:
        num_targets = declared_targets(edge_index, reverse)
        gains_loops = self_loops and isinstance(edge_index, Tensor) and not is_matrix(edge_index)
        if num_targets is not None and gains_loops:  # PyG enlarges an EdgeIndex by a loop for each source
            num_targets = max(num_targets, sources.shape[0])
    elif is_pair:
        num_targets = targets.shape[0]

    if size is not None:
        _check_size(size, sources, targets)
        _, given_targets = size
        num_targets = num_targets if given_targets is None or not is_pair else given_targets
    return Sides(sources, targets, num_targets)


def _check_size(size: Any, sources: Tensor, targets: Tensor | None) -> None:
    if not isinstance(size, (tuple, list)) or len(size) != 2:
        raise ValueError(f"size must be a pair (sources, targets), got {size!r}")
    for count, features, side in zip(size, (sources, targets), ("sources", "targets"), strict=True):
        if count is not None:
            check_count("size", count)
            if features is not None and features.shape[0] != count:
                raise ValueError(f"size gives {count} {side}, but x has {features.shape[0]}")
