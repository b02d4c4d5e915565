"""From an edge list to CSR in both directions, with each row ordered by neighbour and then by edge id."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastfagcn.checks import scale_dtype
from fastfagcn.kernels.backends import choose_backend
from fastfagcn.kernels.layout import Csr
from fastfagcn.kernels.native import extension, new_vector, run_on


class SortedEdges(NamedTuple):
    incoming: Csr
    outgoing: Csr
    longest_incoming: int
    longest_outgoing: int
    is_symmetric: bool
    has_duplicates: bool
    degree_scale: Tensor | None = None  # for each source: its in-degree to the power -1/2, or 0


def sort_edges(
    edge_index: Tensor, sources: int, targets: int, drop_loops: bool, add_loops: bool
) -> SortedEdges:
    """Ids count the kept edges in their given order, and then the added loops of the targets."""
    device = edge_index.device
    sorter = extension.EDGE_SORTERS.get(choose_backend(None, device))
    if sorter is None:
        return sort_edges_with_torch(edge_index, sources, targets, drop_loops, add_loops)
    out_of_range, loops = run_on(device, sorter.survey, edge_index, sources, targets)
    if out_of_range:
        check_range(edge_index, sources, targets)
    dropped, added = loops if drop_loops else 0, targets if add_loops else 0
    total = edge_index.shape[1] - dropped + added
    incoming, outgoing = new_csr(targets, total, device), new_csr(sources, total, device)
    scale = new_vector(sources, torch.float64, device)
    traits = run_on(
        device, sorter.sort, edge_index, sources, targets, dropped, added, incoming, outgoing, scale
    )
    return SortedEdges(incoming, outgoing, degree_scale=scale, **traits)


def new_csr(rows: int, edges: int, device: torch.device) -> Csr:
    return Csr(*[new_vector(count, torch.int32, device) for count in (rows + 1, edges, edges)])


def sort_edges_with_torch(
    edge_index: Tensor, sources: int, targets: int, drop_loops: bool, add_loops: bool
) -> SortedEdges:
    """The same result on any device, for a GPU on which the CUDA kernels are missing or cannot run."""
    check_range(edge_index, sources, targets)
    edges = edge_index.int()
    if drop_loops:
        edges = edges[:, edges[0] != edges[1]]
    nodes = torch.arange(max(sources, targets) + 1, dtype=torch.int32, device=edges.device)
    if add_loops:
        edges = torch.cat([edges, nodes[:targets].expand(2, -1)], 1)
    source, target = edges

    def group(keys: Tensor, ids: Tensor, rows: int, neighbors: Tensor) -> tuple[Csr, Tensor]:
        keys, order = keys.sort(stable=True)
        ids = ids[order]
        return Csr(torch.searchsorted(keys, nodes[: rows + 1], out_int32=True), neighbors[ids], ids), keys

    by_source = source.argsort(stable=True).int()
    incoming, rows = group(target[by_source], by_source, targets, source)
    repeated = ((rows[1:] == rows[:-1]) & (incoming.neighbors[1:] == incoming.neighbors[:-1])).any()
    outgoing, _ = group(incoming.neighbors, incoming.edge_ids, sources, target)
    longest = [csr.offsets.diff(prepend=nodes[:1]).max() for csr in (incoming, outgoing)]
    longest_in, longest_out, has_duplicates = torch.stack([*longest, repeated]).tolist()
    symmetric = torch.equal(incoming.offsets, outgoing.offsets) and torch.equal(
        incoming.neighbors, outgoing.neighbors
    )
    unlisted = nodes.new_full((max(sources - targets, 0),), add_loops and targets > 0)
    degrees = torch.cat([incoming.offsets.diff(), unlisted])[:sources].to(scale_dtype(edges.device))
    scale = degrees.rsqrt().nan_to_num(posinf=0.0)
    return SortedEdges(incoming, outgoing, longest_in, longest_out, symmetric, bool(has_duplicates), scale)


def check_range(edge_index: Tensor, sources: int, targets: int) -> None:
    if edge_index.shape[1] == 0:
        return
    lowest, highest = torch.stack(edge_index.aminmax(dim=1)).tolist()
    for row, count in enumerate((sources, targets)):
        if lowest[row] < 0 or highest[row] >= count:
            value = lowest[row] if lowest[row] < 0 else highest[row]
            kind = "targets" if row == 1 and targets != sources else "nodes"
            raise IndexError(f"edge_index[{row}] holds {value}, which is out of range for {count} {kind}")
