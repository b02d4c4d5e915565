"""The work schedule that every backend follows.

A row of more than `longest` edges is a hub. It is cut into chunks, whose partial sums are added in a fixed
order. `Adjacency.work` holds records of four int32: (row, first chunk, end chunk, 0) for each hub, then
(row, first edge, end edge, 0) for each chunk and then, once a visiting order is set, for every other row.

The chunks decide the order of additions, so they never change. The visiting order changes no bit.
"""

from math import isqrt

import numpy as np
import torch
from torch import Tensor

from fastfagcn.kernels.layout import Adjacency, Csr

# Caps the partial sums at 2 · MAX_CHUNKS rows of features, however many edges there are.
MAX_CHUNKS = 16384
_CPU_CHUNK = 256  # a longer float32 sum of like terms drifts by more than 1e-5
# In a graph that is used once, rows up to this length stay whole: splitting them would cost more than it
# saves.
_GPU_UNSPLIT = 256
_SORTING_WINDOW = 2048
_MOST_ROWS_SORTED_WHOLE = 1 << 19


def _chunk_length(num_edges: int, longest_row: int, on_gpu: bool, for_many_calls: bool) -> int:
    if not on_gpu:
        preferred = _CPU_CHUNK
    elif longest_row <= _GPU_UNSPLIT and not for_many_calls:
        preferred = _GPU_UNSPLIT
    else:  # short enough that the last item to finish is a small part of the kernel's time
        preferred = min(max(isqrt(num_edges >> 6), 32), 512)
    return max(preferred, isqrt(longest_row))  # merging a hub then takes no longer than summing a chunk


def split_hubs(csr: Csr, columns: int, longest_row: int, on_gpu: bool, for_many_calls: bool) -> Adjacency:
    """The direction with its hubs cut into chunks, and its other rows in their own order.

    `on_gpu` says where it will be used. The schedule itself is put beside `csr`.
    """
    offsets = csr.offsets
    sizes = offsets.shape[0] - 1, columns, csr.neighbors.shape[0]
    longest = _chunk_length(csr.neighbors.shape[0], longest_row, on_gpu, for_many_calls)
    if longest_row <= longest:
        return Adjacency(*csr, offsets.new_empty(0), *sizes, 0, 0, longest)
    # Hubs are few, so NumPy does this sooner than a dozen GPU launches would.
    starts = offsets.cpu().numpy()
    lengths = starts[1:] - starts[:-1]
    rows = np.flatnonzero(lengths > longest)
    while (parts := (lengths[rows] - 1) // longest + 1).sum() > MAX_CHUNKS:
        longest += longest // 4
        rows = rows[lengths[rows] > longest]
    ends = parts.cumsum()
    chunk_rows = rows.repeat(parts)
    part = np.arange(len(chunk_rows)) - (ends - parts).repeat(parts)
    bounds = starts[chunk_rows] + (part + np.array([[0], [1]])) * lengths[chunk_rows] // parts.repeat(parts)
    work = np.zeros((len(rows) + len(chunk_rows), 4), np.int32)
    work[:, :3] = np.hstack([[rows, ends - parts, ends], [chunk_rows, *bounds]]).T
    return Adjacency(*csr, offsets.new_tensor(work.ravel()), *sizes, len(rows), len(chunk_rows), longest)


def set_visiting_order(adjacency: Adjacency, order: Tensor | None, is_local: bool) -> Adjacency:
    """Visit rows in `order`, by default their own. A GPU also sorts them by length within windows."""
    offsets = adjacency.offsets
    if order is None and not offsets.is_cuda:
        return adjacency
    rows = torch.arange(adjacency.rows, device=offsets.device) if order is None else order
    lengths = offsets.diff()[rows]
    key = _length_key(adjacency, lengths, is_local) if offsets.is_cuda else torch.zeros_like(rows)
    key.masked_fill_(lengths > adjacency.longest, -(2**62))
    rows = rows[key.argsort(stable=True)[adjacency.num_hubs :]].int()
    items = torch.stack([rows, offsets[rows], offsets[rows + 1], torch.zeros_like(rows)], 1)
    hubs_and_chunks = adjacency.work[: 4 * (adjacency.num_hubs + adjacency.num_chunks)]
    return adjacency._replace(
        work=torch.cat([hubs_and_chunks, items.view(-1)]), ordered=True, is_local=is_local
    )


def _length_key(adjacency: Adjacency, lengths: Tensor, is_local: bool) -> Tensor:
    """A key that sorts the rows by length, longest first, within each window of the visiting order.

    Rows of one length keep a warp's lanes equally busy, and a long row that started last would finish late.
    The window is the whole graph, unless that would lose locality or scatter rows far beyond the cache.
    """
    num_rows = lengths.shape[0]
    whole = not is_local and num_rows <= _MOST_ROWS_SORTED_WHOLE
    window = torch.arange(num_rows, device=lengths.device) // (num_rows if whole else _SORTING_WINDOW) + 1
    window.masked_fill_(lengths > 32 + 4 * adjacency.edges // num_rows, 0)
    return window * (adjacency.longest + 1) - lengths
