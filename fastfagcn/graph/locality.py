"""An order of the nodes in which consecutive rows gather the same features, found by label propagation."""

import numpy as np
import torch
from torch import Tensor

from fastfagcn.kernels.layout import Adjacency, Csr

_MOST_SAMPLES = 32  # neighbours that vote on a node's label
_ROUNDS, _ROUNDS_WITH_FEW_SAMPLES = 4, 8  # Labels spread more slowly among fewer voters.
# Nodes vote a block at a time, and see the new labels of earlier blocks, which halves the rounds.
_FEWEST_BLOCKS = 4
_GPU_BLOCK_ROWS, _CPU_BLOCK_ROWS = 1 << 19, 1 << 14
# An order is judged on a few windows of consecutive rows, by the share of their gathers that would miss.
_WINDOW, _WINDOWS = 2048, 8
_ALREADY_LOCAL = 0.2  # With fewer misses than this, no order is sought.
_BYTES_FOR_A_VOTE = 450  # A gather fetches this much from memory in the time that one vote takes.
_WORTHWHILE = 0.75  # A new order must cut the misses to this fraction.


def community_order(adjacency: Adjacency | Csr) -> Tensor | None:
    """A permutation that lists a square graph's nodes community by community.

    None means that the nodes' own order is about as good: it is already local, or there are no communities.
    The result depends on the graph and the device type alone.
    """
    device = adjacency.offsets.device
    num_nodes = adjacency.offsets.shape[0] - 1
    if num_nodes < 2 * _WINDOW or adjacency.neighbors.shape[0] == 0:
        return None
    nodes = torch.arange(num_nodes, device=device)
    misses_now = _miss_rate(adjacency, nodes)
    if misses_now < _ALREADY_LOCAL:
        return None
    # Ties go to the lowest label, so labels must say nothing of position. An odd factor permutes them.
    labels = (nodes * 0x9E3779B1 & 0x7FFFFFFF).int()
    blocks = nodes.split(
        min(_GPU_BLOCK_ROWS if nodes.is_cuda else _CPU_BLOCK_ROWS, num_nodes // _FEWEST_BLOCKS + 1)
    )
    for _ in range(_num_rounds(adjacency)):
        for block in blocks:
            labels[block] = _commonest(labels[_sample_neighbors(adjacency, block)])
    order = labels.argsort(stable=True)
    return order if _miss_rate(adjacency, order) < _WORTHWHILE * misses_now else None


def search_cost(adjacency: Adjacency) -> int:
    """About how many bytes a gather could fetch in the time that `community_order` takes."""
    return adjacency.rows * _num_samples(adjacency) * _num_rounds(adjacency) * _BYTES_FOR_A_VOTE


def is_local(adjacency: Adjacency | Csr) -> bool:
    """Whether, in the nodes' own order, most gathered rows were gathered shortly before."""
    num_rows = adjacency.offsets.shape[0] - 1
    if num_rows < _WINDOWS * _WINDOW:  # any order of so few rows would seem local
        return False
    return _miss_rate(adjacency, torch.arange(num_rows, device=adjacency.offsets.device)) < 0.5


def _num_samples(adjacency: Adjacency | Csr) -> int:
    return min(max(adjacency.neighbors.shape[0] // (adjacency.offsets.shape[0] - 1), 4), _MOST_SAMPLES)


def _num_rounds(adjacency: Adjacency | Csr) -> int:
    return _ROUNDS if _num_samples(adjacency) == _MOST_SAMPLES else _ROUNDS_WITH_FEW_SAMPLES


def _sample_neighbors(adjacency: Adjacency | Csr, rows: Tensor) -> Tensor:
    """Evenly spaced neighbours, one row for each of `rows`. An isolated node stands for its own."""
    samples = _num_samples(adjacency)
    begin = adjacency.offsets[rows].unsqueeze(1)
    length = adjacency.offsets[rows + 1].unsqueeze(1) - begin
    slots = begin + torch.arange(samples, device=rows.device) * length // samples
    sampled = adjacency.neighbors[slots.clamp_(max=adjacency.neighbors.shape[0] - 1)]
    return torch.where(length > 0, sampled, rows.int().unsqueeze(1))


def _commonest(votes: Tensor) -> Tensor:
    """The most frequent value of each row, the lowest among equals. `torch.mode` promises no such rule."""
    votes = votes.sort(1).values if votes.is_cuda else torch.from_numpy(np.sort(votes.numpy(), 1))
    position = torch.arange(votes.shape[1], dtype=torch.int8, device=votes.device)
    run_starts = torch.where(votes != votes.roll(1, 1), position, 0).cummax(1).values
    return votes.gather(1, (position - run_starts).argmax(1, keepdim=True)).squeeze(1)


def _miss_rate(adjacency: Adjacency | Csr, order: Tensor) -> float:
    """The share of sampled gathers that are the first of their row within a window of `order`."""
    starts = torch.linspace(0, order.shape[0] - _WINDOW, _WINDOWS, dtype=torch.float64, device=order.device)
    rows = order[(starts.long().unsqueeze(1) + torch.arange(_WINDOW, device=order.device)).view(-1)]
    gathered = _sample_neighbors(adjacency, rows)
    # Count the distinct neighbours of each row, since sampling a short row gives the same one several times.
    within_rows = gathered.diff(dim=1).count_nonzero() + rows.shape[0]
    within_windows = gathered.view(_WINDOWS, -1).sort(1).values.diff(dim=1).count_nonzero() + _WINDOWS
    return float(within_windows / within_rows)
