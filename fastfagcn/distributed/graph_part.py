"""One rank's share of a graph."""

from __future__ import annotations

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from fastfagcn.checks import (
    accumulator_dtype,
    check_count,
    check_dense,
    check_device,
    check_matrix,
    checked_edge_index,
)
from fastfagcn.distributed.collectives import Peers, served_devices
from fastfagcn.distributed.exchange import Boundary
from fastfagcn.distributed.partition import EdgeList, Partition
from fastfagcn.graph.conventions import Conventions, Normalization, inverse_roots, weighted_degrees
from fastfagcn.graph.graph import Graph
from fastfagcn.graph.structure import MAX_SIZE, ordinary_tensors
from fastfagcn.nn.steps import check_constant_weights
from fastfagcn.progress import stage

Device = torch.device | str | None


class GraphPart:
    """This rank's nodes and the edges into them, with the weights that `Graph` gives the whole graph.

    Every rank of the group passes the same whole `edge_index`, and later makes the same calls in the same
    order. The edges are read a block at a time and not kept, so they may be mapped from a file.

    With h holding a row for each of `nodes`, `fa_aggregate(part.exchange(h), part.graph, ...)` gives those
    nodes' rows of the whole graph's result. So does `spmm`.

    Args:
        edge_index, num_nodes, edge_weight, self_loops, normalize: as for `Graph`. The weights are constants.
        device: where the part lives; by default the current GPU under NCCL, and otherwise with `edge_index`.
        group: a torch.distributed process group; by default all ranks.

    Attributes:
        nodes: int64 (m,), on the CPU: the ids of this rank's nodes, in the order of its rows.
        graph: a `Graph` with those m targets, followed by the boundary: their sources on other ranks.
        num_nodes: the number of nodes in the whole graph.
        conventions: has the attributes `self_loops` and `normalize`.

    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> part = GraphPart(torch.tensor([[0, 1], [1, 2]]), 3)
    >>> part.nodes.tolist(), part.exchange(torch.ones(3, 8)).shape
    ([0, 1, 2], torch.Size([3, 8]))
    >>> dist.destroy_process_group()
    """

    _is_undirected = False

    def __init__(
        self,
        edge_index: Tensor,
        num_nodes: int,
        edge_weight: Tensor | None = None,
        *,
        self_loops: bool = True,
        normalize: Normalization = True,
        device: Device = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        edge_index = checked_edge_index(edge_index)
        check_count("num_nodes", num_nodes)
        if num_nodes > MAX_SIZE:
            raise ValueError(f"num_nodes must be at most {MAX_SIZE:,}, got {num_nodes:,}")
        self.conventions = Conventions.checked(self_loops, normalize, self._is_undirected)
        if edge_weight is not None:
            check_constant_weights(edge_weight, edge_index, normalize)
        if not dist.is_initialized():
            raise RuntimeError(
                "a GraphPart needs other ranks: call torch.distributed.init_process_group first"
            )
        if device is None:
            # A group that does not include this rank has no backend to ask for, and `Peers` refuses it.
            has_nccl = dist.get_rank(group) >= 0 and served_devices(group).get("cuda") == "nccl"
            device = "cuda" if has_nccl else edge_index.device
        self.num_nodes, self.peers = int(num_nodes), Peers(group, device)
        with ordinary_tensors(), stage("dividing the graph"):
            self.graph = self._own_graph(edge_index, edge_weight)
            if self.conventions.normalize is True:
                self.graph = self._normalized(self.graph, edge_weight)
        self._boundary.bytes_sent = 0

    @classmethod
    def undirected(
        cls,
        edge_index: Tensor,
        num_nodes: int,
        *,
        self_loops: bool = False,
        normalize: Normalization = True,
        device: Device = None,
        group: dist.ProcessGroup | None = None,
    ) -> GraphPart:
        """A part of `Graph.undirected`, as FAGCN takes it, or with a loop at each node as GCN does."""
        part = cls.__new__(cls)
        part._is_undirected = True
        cls.__init__(
            part,
            edge_index,
            num_nodes,
            self_loops=self_loops,
            normalize=normalize,
            device=device,
            group=group,
        )
        return part

    def _own_graph(self, edge_index: Tensor, edge_weight: Tensor | None) -> Graph:
        peers, array = self.peers, edge_index.numpy(force=True)
        edges = EdgeList(array, self.num_nodes, self._is_undirected, edge_weight)
        facts = peers.gather_numbers([self.num_nodes, array.shape[1], edges.checksum()])
        if len(differing := (facts != facts[0]).any(1).nonzero()):
            raise ValueError(
                f"every rank must have the same whole graph, but rank {int(differing[0])} has another "
                "edge_index, edge_weight or num_nodes than rank 0"
            )
        for node in (array.min(), array.max()) if array.size else ():
            if not 0 <= node < self.num_nodes:
                raise ValueError(f"edge_index holds {node}, outside 0 to {self.num_nodes - 1}")
        partition = peers.call_on_first(partial(edges.partition, peers.count, peers.device))
        partition = partition or Partition.empty(self.num_nodes, peers.count)
        partition = Partition(*(peers.broadcast(field.to(peers.device)).cpu() for field in partition))
        self.nodes = partition.order.tensor_split(partition.bounds[1:-1])[peers.rank].long()
        local, own = edges.local_edges(partition, peers.rank), len(self.nodes)
        self._boundary = Boundary(peers, partition.bounds, local.wanted)
        self_loops, normalize = self.conventions.self_loops, self.conventions.normalize
        return Graph(
            local.edge_index.to(peers.device),
            own + len(local.wanted),
            None if local.weights is None else local.weights.to(peers.device),
            self_loops,
            "mean" if normalize == "mean" else False,  # The other normalisation needs the boundary's degrees.
            num_targets=own,
        )

    def _normalized(self, graph: Graph, edge_weight: Tensor | None) -> Graph:
        """A node's owner has all the edges into it, and so its true degree, which it tells the others."""

        def scaled_by(degrees: Tensor) -> Graph:
            roots = inverse_roots(degrees)
            of_sources = self._boundary(roots.unsqueeze(1)).squeeze(1)
            return graph.with_scales(*self.conventions.scales(roots, of_sources))

        if edge_weight is None:
            return scaled_by(graph.incoming.offsets.diff())
        weights = graph.weights(torch.float64)
        factors = scaled_by(weighted_degrees(graph.edge_index[1], weights, graph.num_targets))
        return graph.with_weights(
            (weights * factors.weights(torch.float64)).to(accumulator_dtype(edge_weight.dtype))
        )

    @property
    def bytes_sent(self) -> int:
        """All that this rank has sent in `exchange`, forward and backward."""
        return self._boundary.bytes_sent

    def exchange(self, h: Tensor) -> Tensor:
        """h (m, F) and then the boundary's rows, (graph.num_nodes, F). Gradients go back to their owners."""
        check_matrix("h", h, len(self.nodes))
        check_device("h", h, self.peers.device)
        return self._boundary(h)

    def collect(self, rows: Tensor) -> Tensor:
        """All ranks' rows (m, ...) as one detached CPU tensor (num_nodes, ...), in the order of ids."""
        check_dense("rows", rows)
        if rows.shape[:1] != self.nodes.shape:
            raise ValueError(f"rows has shape {tuple(rows.shape)}, but this rank has {len(self.nodes)} nodes")
        whole = rows.new_empty(self.num_nodes, *rows.shape[1:], device="cpu")
        ids, blocks = (
            self.peers.gather_rows(own.detach().to(self.peers.device)) for own in (self.nodes, rows)
        )
        for nodes, block in zip(ids, blocks, strict=True):
            whole[nodes.cpu()] = block.cpu()
        return whole

    def __repr__(self) -> str:
        return f"GraphPart(rank {self.peers.rank} of {self.peers.count}, {self.graph})"
