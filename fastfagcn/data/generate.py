"""Seeded random graphs: small labelled data sets, and bare structures of any size.

The structure generators work a block at a time, so they need little memory beyond their result. They make no
self loops, but may repeat an edge. A seed gives the same graph on the same kind of device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastfagcn.data.dataset import MAX_COUNT, Dataset
from fastfagcn.data.edges import both_directions

Device = torch.device | str

_BLOCK_EDGES = 1 << 22


def heterophilous_dataset(num_nodes: int = 2000, *, seed: int = 0) -> Dataset:
    """Four classes with 32 noisy features, in which nodes mostly link to one other class.

    A node's own features say little about its class, and its ten or so neighbours say much more.

    >>> heterophilous_dataset(100).x.shape
    (100, 32)
    """
    classes, features, edges_per_node, partner_share, signal = 4, 32, 5, 0.85, 0.3
    _check_range("num_nodes", num_nodes, classes)
    rng = np.random.default_rng(seed)
    y = np.arange(num_nodes) % classes
    x = rng.standard_normal((num_nodes, features), dtype=np.float32)
    x += np.float32(signal) * (y[:, None] == np.arange(features) % classes)

    sources = np.repeat(np.arange(num_nodes), edges_per_node)
    partners = rng.integers(num_nodes // classes, size=len(sources)) * classes + (y[sources] ^ 1)
    anyone = rng.integers(num_nodes, size=len(sources))
    targets = np.where(rng.random(len(sources)) < partner_share, partners, anyone)
    pairs = np.stack([sources, targets])[:, sources != targets]
    return Dataset("heterophilous", both_directions(pairs, num_nodes), num_nodes, x, y)


def two_class_dataset(p_between: float, *, seed: int = 0) -> Dataset:
    """The FAGCN paper's graph: two classes of 100 nodes with 20 features from N(±0.5, 1).

    Two nodes are linked with probability 0.05 within a class and `p_between` across the classes.
    """
    if not 0 <= p_between <= 1:
        raise ValueError(f"p_between must be between 0 and 1, got {p_between}")
    num_nodes, features, p_within = 200, 20, 0.05
    rng = np.random.default_rng(seed)
    y = np.arange(num_nodes) * 2 // num_nodes
    x = rng.normal(y[:, None] - 0.5, 1.0, (num_nodes, features)).astype(np.float32)
    linked = rng.random((num_nodes, num_nodes)) < np.where(y[:, None] == y, p_within, p_between)
    edge_index = both_directions(np.stack(np.triu(linked, 1).nonzero()), num_nodes)
    return Dataset(f"two_class_{p_between:g}", edge_index, num_nodes, x, y)


def uniform_edges(
    num_nodes: int,
    num_edges: int,
    *,
    seed: int = 0,
    device: Device = "cpu",
    directed: bool = False,
    dtype: torch.dtype = torch.int64,
) -> Tensor:
    """A `(2, num_edges)` edge index whose ends are uniform over the nodes.

    `num_edges` counts directed edges. Unless `directed`, it is rounded down to an even number,
    and the second half of the columns reverses the first.

    >>> uniform_edges(100, 1000).shape
    torch.Size([2, 1000])
    """
    random = _RandomGraph(num_nodes, num_edges, seed, device, directed, dtype)
    return random.fill(lambda count: random.nodes(2, count))


def skewed_edges(num_nodes: int, num_edges: int, **options: Any) -> Tensor:
    """Like `uniform_edges`, for a Chung-Lu graph with shuffled ids: the node of rank r weighs r^-0.5."""
    random = _RandomGraph(num_nodes, num_edges, **options)
    ids = random.permutation()
    # Inverting the integral of r^-0.5 from 1/2 to n + 1/2 spares a search per edge. It is within 4% of the
    # weight of rank 1, and within 1% from rank 2 on.
    low, high = 0.5**0.5, (num_nodes + 0.5) ** 0.5

    def draw(count: int) -> Tensor:
        ranks = random.uniform(2, count).mul_(high - low).add_(low).square_().sub_(0.5)
        return ids[ranks.long().clamp_(0, num_nodes - 1)]

    return random.fill(draw)


def community_edges(num_nodes: int, num_edges: int, *, community_size: int = 2000, **options: Any) -> Tensor:
    """Like `uniform_edges`, with 80% of the edges drawn inside a community. The ids are shuffled."""
    _check_range("community_size", community_size, 1)
    random = _RandomGraph(num_nodes, num_edges, **options)
    ids = random.permutation()

    def draw(count: int) -> Tensor:
        ends = random.nodes(2, count)
        first = ends[0] - ends[0] % community_size
        inside = first + (random.uniform(count) * (num_nodes - first).clamp_(max=community_size)).long()
        ends[1] = torch.where(random.uniform(count) < 0.8, inside, ends[1])
        return ids[ends]

    return random.fill(draw)


def small_graph_batch(num_graphs: int, *, seed: int = 0, device: Device = "cpu") -> tuple[Tensor, int]:
    """The edge index and node count of disjoint, undirected graphs the size of molecules.

    Each is a random tree of 10 to 40 nodes with about one more edge for every ten nodes.
    """
    _check_range("num_graphs", num_graphs, 0)
    rng = np.random.default_rng(seed)
    sizes = rng.integers(10, 41, num_graphs)
    first = np.repeat(np.cumsum(sizes) - sizes, sizes)
    children = np.flatnonzero(np.arange(len(first)) > first)
    sources = np.concatenate([children, children[rng.random(len(children)) < 0.1]])
    pairs = np.stack([sources, rng.integers(first[sources], sources)])
    return torch.from_numpy(both_directions(pairs, len(first))).to(device, torch.int64), len(first)


@dataclass
class _RandomGraph:
    """Random draws for one graph, which leave torch's global generator alone."""

    num_nodes: int
    num_edges: int
    seed: int = 0
    device: Device = "cpu"
    directed: bool = False
    dtype: torch.dtype = torch.int64

    def __post_init__(self) -> None:
        _check_range("num_nodes", self.num_nodes, 2)
        _check_range("num_edges", self.num_edges, 0)
        if self.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"dtype must be torch.int32 or torch.int64, got {self.dtype}")
        self.generator = torch.Generator(self.device).manual_seed(self.seed)

    def nodes(self, *shape: int) -> Tensor:
        return torch.randint(self.num_nodes, shape, generator=self.generator, device=self.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device, dtype=torch.float64)

    def permutation(self) -> Tensor:
        return torch.randperm(self.num_nodes, generator=self.generator, device=self.device)

    def fill(self, draw: Callable[[int], Tensor]) -> Tensor:
        drawn = self.num_edges if self.directed else self.num_edges // 2
        listed = drawn if self.directed else 2 * drawn
        edge_index = torch.empty(2, listed, dtype=self.dtype, device=self.device)
        for start in range(0, drawn, _BLOCK_EDGES):
            stop = min(start + _BLOCK_EDGES, drawn)
            ends = draw(stop - start)
            # Avoid self loops by taking the next node as the target.
            ends[1].add_(ends[0] == ends[1]).remainder_(self.num_nodes)
            edge_index[:, start:stop] = ends
            if not self.directed:
                edge_index[:, drawn + start : drawn + stop] = ends.flip(0)
        return edge_index


def _check_range(name: str, value: int, minimum: int) -> None:
    if not minimum <= value <= MAX_COUNT:
        raise ValueError(f"{name} must be between {minimum} and {MAX_COUNT}, got {value}")
