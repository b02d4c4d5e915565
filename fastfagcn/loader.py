"""Drop-ins for `torch_geometric.loader`'s neighbour loaders, which need neither pyg-lib nor torch-sparse."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info
from torch_geometric import loader as pyg
from torch_geometric.data import Data
from torch_geometric.sampler import BaseSampler, NegativeSampling, SamplerOutput

from fastfagcn.checks import check_count, check_dense, checked_edge_index
from fastfagcn.kernels.native import HUGE_PAGES_FROM, new_tensor
from fastfagcn.sampling.node_ids import check_ids, checked_nodes
from fastfagcn.sampling.subgraphs import SubgraphSampler

__all__ = ["LinkNeighborLoader", "NeighborLoader"]


class _FeaturesOnHugePages:
    """A mix-in for PyG's loaders, whose `filter_fn` turns a sampled subgraph into a batch.

    Faulting in small pages for a large batch's `x` takes longer than all the rest of the loading together. So
    PyG makes the batch from features of no width, and the real ones are copied into huge pages.
    """

    def filter_fn(self: Any, out: SamplerOutput) -> Any:
        # In a worker PyG copies into shared memory, which spares a second copy.
        if get_worker_info() is not None or (x := _large_features(self.data, len(out.node))) is None:
            return super().filter_fn(out)  # type: ignore[misc]
        bare = copy.copy(self)
        bare.data, bare.transform, bare.transform_sampler_output = copy.copy(self.data), None, None
        bare.data.x = x[:, :0]
        out = self.transform_sampler_output(out) if self.transform_sampler_output else out
        batch, rows = bare.filter_fn(out), new_tensor((len(out.node), *x.shape[1:]), x.dtype, x.device)
        batch.x = torch.index_select(x, 0, out.node, out=rows)
        return batch if self.transform is None else self.transform(batch)


def _large_features(data: Data, num_nodes: int) -> Tensor | None:
    """`data.x`, if it is an ordinary tensor with a row for each node, and so many rows fill a huge page."""
    x = data.x
    if type(x) is not Tensor or not x.is_cpu or x.layout is not torch.strided or x.dim() < 2:
        return None
    if x.requires_grad or x.is_quantized or num_nodes * x[:1].nbytes < HUGE_PAGES_FROM:
        return None
    return x if data.is_node_attr("x") and data.__cat_dim__("x", x) == 0 else None


class NeighborLoader(_FeaturesOnHugePages, pyg.NeighborLoader):
    """PyG's `NeighborLoader`, with its arguments and its batches, for a homogeneous `Data`.

    Temporal, weighted and disjoint sampling raise `NotImplementedError`. `is_sorted` is accepted and not
    needed. `torch.manual_seed` repeats the batches, given the same number of workers.

    >>> data = Data(x=torch.randn(4, 8), edge_index=torch.tensor([[0, 1, 2], [1, 2, 3]]))
    >>> (batch,) = NeighborLoader(data, [15, 10], torch.tensor([3]))
    >>> batch.n_id.tolist(), batch.edge_index.tolist(), batch.num_sampled_nodes
    ([3, 2, 1], [[1, 2], [0, 1]], [1, 1, 1])
    """

    def __init__(
        self,
        data: Data,
        num_neighbors: list[int],
        input_nodes: Any = None,
        input_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable | None = None,
        transform_sampler_output: Callable | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: BaseSampler | None = None,
        directed: bool = True,
        **kwargs: Any,
    ) -> None:
        _check_supported(data, disjoint, input_time=input_time, time_attr=time_attr, weight_attr=weight_attr)
        if input_nodes is not None:
            input_nodes = _checked_input_nodes(input_nodes, data.num_nodes)
        if neighbor_sampler is None:
            neighbor_sampler = SubgraphSampler(
                data, num_neighbors, replace, subgraph_type if directed else "induced"
            )
        super().__init__(
            data,
            num_neighbors,
            input_nodes,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            neighbor_sampler=neighbor_sampler,
            **kwargs,
        )


class LinkNeighborLoader(_FeaturesOnHugePages, pyg.LinkNeighborLoader):
    """PyG's `LinkNeighborLoader`, within the limits of `NeighborLoader`, and with one more argument.

    Args:
        exclude_target_edges: sample each batch as if the graph had no edge, in either direction, between the
            two nodes of any pair that the batch scores. The model then cannot see the links that it is to
            predict. Those nodes still get their full number of neighbours, from their other edges.

    >>> data = Data(edge_index=torch.tensor([[0, 1, 2], [1, 0, 1]]), num_nodes=3)
    >>> (batch,) = LinkNeighborLoader(data, [10], torch.tensor([[0], [1]]), exclude_target_edges=True)
    >>> batch.n_id[batch.edge_label_index].tolist(), batch.n_id[batch.edge_index].tolist()
    ([[0], [1]], [[2], [1]])
    """

    def __init__(
        self,
        data: Data,
        num_neighbors: list[int],
        edge_label_index: Tensor | None = None,
        edge_label: Tensor | None = None,
        edge_label_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable | None = None,
        transform_sampler_output: Callable | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: BaseSampler | None = None,
        directed: bool = True,
        *,
        exclude_target_edges: bool = False,
        **kwargs: Any,
    ) -> None:
        _check_supported(
            data, disjoint, edge_label_time=edge_label_time, time_attr=time_attr, weight_attr=weight_attr
        )
        neg_sampling = NegativeSampling.cast(neg_sampling)
        _check_links(data, edge_label_index, edge_label, neg_sampling)
        if neighbor_sampler is None:
            neighbor_sampler = SubgraphSampler(
                data, num_neighbors, replace, subgraph_type if directed else "induced"
            )
        if isinstance(neighbor_sampler, SubgraphSampler):
            # Another loader may share the sampler, and must keep its own setting.
            neighbor_sampler = copy.copy(neighbor_sampler)
            neighbor_sampler.exclude_target_edges = exclude_target_edges
        elif exclude_target_edges:
            raise ValueError(
                "with exclude_target_edges, neighbor_sampler must come from a loader of fastfagcn"
            )
        super().__init__(
            data,
            num_neighbors,
            edge_label_index,
            edge_label,
            neg_sampling=neg_sampling,
            neg_sampling_ratio=neg_sampling_ratio,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            neighbor_sampler=neighbor_sampler,
            **kwargs,
        )


def _check_supported(data: Any, disjoint: bool, **options: object) -> None:
    """Each of the `options` must be None."""
    given = [name for name, value in options.items() if value is not None] + ["disjoint"] * bool(disjoint)
    if not isinstance(data, Data):
        given.insert(0, f"data of type {type(data).__name__}")
    if given:
        raise NotImplementedError(
            f"{' and '.join(given)} cannot be used: this loader samples a homogeneous Data uniformly, "
            "into one subgraph for each batch. For more, use torch_geometric.loader with pyg-lib"
        )
    check_count("data.num_nodes", data.num_nodes)


def _checked_input_nodes(nodes: Any, num_nodes: int) -> Tensor:
    """A mask stays a mask, since PyG then fills `input_id` with the nodes' ids."""
    if not isinstance(nodes, Tensor):
        try:
            nodes = torch.tensor(nodes)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"input_nodes must be node ids or a mask: {error}") from None
        nodes = nodes if nodes.dtype is torch.bool else nodes.long()
    checked_nodes("input_nodes", nodes, num_nodes)
    return nodes


def _check_links(
    data: Data, pairs: Tensor | None, labels: Tensor | None, negatives: NegativeSampling | None
) -> None:
    if pairs is not None:
        check_ids("edge_label_index", checked_edge_index(pairs, "edge_label_index"), data.num_nodes)
    elif (pairs := data.edge_index) is None:
        raise ValueError("edge_label_index is needed, since data has no edge_index")
    vectors = {"edge_label": (labels, pairs.shape[-1], "link")}
    if negatives is not None:
        vectors["neg_sampling.src_weight"] = negatives.src_weight, data.num_nodes, "node"
        vectors["neg_sampling.dst_weight"] = negatives.dst_weight, data.num_nodes, "node"
    for name, (values, length, unit) in vectors.items():
        if values is not None:
            check_dense(name, values)
            if values.shape[:1] != (length,):
                raise ValueError(
                    f"{name} must have length {length}, one for each {unit}, got {(*values.shape,)}"
                )
