"""How an edge list is read: its direction, its loops, and the normalisation of its weights.

`Graph`, the drop-in layers, the sampler and the ranks all take these rules from here. They are in plain,
differentiable torch that repeats bit for bit.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fastfagcn._compat import TRACING_TENSORS, replaced
from fastfagcn.checks import accumulator_dtype, scale_dtype

Normalization = bool | Literal["mean"]
DIRECTIONS = ("source_to_target", "target_to_source", "undirected")


class Conventions(NamedTuple):
    """The rules that turn given edges and weights into final ones. By default they change nothing.

    Attributes:
        self_loops: give each node one loop, after the other edges. It replaces the node's given loops, and
            takes the weight of the last of them.
        normalize: divide the weight of j→i by √(d_i d_j), with d the weighted in-degree, or with "mean" by
            d_i.
        direction: "target_to_source" if row 1 holds the sources. With "undirected", each edge counts in both
            directions and once, and given loops are dropped.
        loop_weight: the weight of a loop that replaces none, if the other edges have weights.
        keeps_given_loops: the loops of `self_loops` join the given ones instead of replacing them.
    """

    self_loops: bool = False
    normalize: Normalization = False
    direction: str = "source_to_target"
    loop_weight: float = 1.0
    keeps_given_loops: bool = False

    @classmethod
    def checked(cls, self_loops: bool, normalize: Normalization, undirected: bool = False) -> Conventions:
        """From the arguments of a public function."""
        if isinstance(normalize, str) and normalize != "mean":
            raise ValueError(f"normalize must be True, False or 'mean', got {normalize!r}")
        normalize = normalize if isinstance(normalize, str) else bool(normalize)
        return cls(bool(self_loops), normalize, "undirected" if undirected else "source_to_target")

    @property
    def is_reversed(self) -> bool:
        return self.direction == "target_to_source"

    def oriented(self, edge_index: Tensor) -> Tensor:
        """Given edges with their sources in row 0, or such edges back in the given direction."""
        return edge_index.flip(0) if self.is_reversed else edge_index

    def in_row_order(self, num_sources: int, num_targets: int) -> tuple[int, int]:
        """The number of nodes that row 0 of the given edges can name, and the number for row 1."""
        return (num_targets, num_sources) if self.is_reversed else (num_sources, num_targets)

    def with_loops(self, edge_index: Tensor, num_loops: int) -> Tensor:
        """The final edges, from oriented ones. With `self_loops`, the first `num_loops` nodes get a loop."""
        if not self.self_loops:
            return edge_index
        loops = torch.arange(num_loops, device=edge_index.device).expand(2, -1)
        return torch.cat([edge_index if self.keeps_given_loops else without_loops(edge_index), loops], 1)

    def weighed(self, index: Tensor, weights: Tensor, num_nodes: int, name: str) -> tuple[Tensor, Tensor]:
        """The final edges and weights, from oriented ones that an error calls `name`.

        A replaced loop stays in its place with weight 0, so that no size depends on the data.
        """
        weights = weights.to(accumulator_dtype(weights.dtype))
        if self.self_loops:
            of_loops = weights.new_full((num_nodes,), self.loop_weight)
            if not self.keeps_given_loops:
                of_loops = torch.cat([weights, of_loops[:1]])[last_loops(index, num_nodes)]
                weights = weights.masked_fill(index[0] == index[1], 0)
            index = replaced(self, keeps_given_loops=True).with_loops(index, num_nodes)
            weights = torch.cat([weights, of_loops])
        if self.normalize:
            roots = inverse_roots(weighted_degrees(index[1], weights, num_nodes), name)
            target_scale, source_scale = self.scales(roots, roots)
            weights = source_scale[index[0]] * weights * target_scale[index[1]]
        return index, weights

    def scales(self, of_targets: Tensor, of_sources: Tensor) -> tuple[Tensor, Tensor]:
        """The factors that normalise, from the `inverse_roots` of the targets' and the sources' degrees."""
        if self.normalize == "mean":
            return of_targets.square(), torch.ones_like(of_sources)
        return of_targets, of_sources


def without_loops(edge_index: Tensor) -> Tensor:
    return edge_index.index_select(1, non_loops(edge_index))


def non_loops(edge_index: Tensor) -> Tensor:
    """The positions of the edges that join two different nodes."""
    return (edge_index[0] != edge_index[1]).nonzero().squeeze(1)


def last_loops(edge_index: Tensor, num_targets: int) -> Tensor:
    """The position of each target's last loop, or -1 if it has none."""
    sources, targets = edge_index[0], edge_index[1].long()
    positions = torch.arange(sources.shape[0], device=sources.device).masked_fill(sources != targets, -1)
    return positions.new_full((num_targets,), -1).scatter_reduce(0, targets, positions, "amax")


def weighted_degrees(ends: Tensor, weights: Tensor, num_nodes: int) -> Tensor:
    """The sum of the weights at each node. `ends` is one row of an `edge_index`."""
    degrees = torch.zeros(num_nodes, dtype=scale_dtype(weights.device), device=weights.device)
    # Unlike index_add, this adds in a fixed order on a GPU; on the CPU it does so for float64.
    return degrees.index_put((ends,), weights.to(degrees.dtype), accumulate=True)


def inverse_roots(degrees: Tensor, name: str | None = None) -> Tensor:
    """1/√d, or 0 with a finite gradient where d is 0. Given a `name` for the error, it refuses d < 0."""
    if name is not None and is_readable(degrees) and (degrees < 0).any():
        node = int((degrees < 0).nonzero()[0])
        raise ValueError(
            f"{name} must not be negative, but node {node} has {degrees[node].item():g}: "
            "use normalize=False for signed weights"
        )
    isolated = degrees == 0
    return degrees.to(scale_dtype(degrees.device)).masked_fill(isolated, 1).rsqrt().masked_fill(isolated, 0)


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can branch on its values: not while tracing, nor under vmap, which hides a dimension."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or tensor.is_meta:
        return False
    return not isinstance(tensor, TRACING_TENSORS) and torch.func.debug_unwrap(tensor).dim() == tensor.dim()
