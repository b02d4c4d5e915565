"""Sparse products on torch's own kernels: what a careful user can write without an extension."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from .graphs import Edges

# On a GPU, the gradient of `embedding_bag`'s weights numbers 32 threads an edge with a 32-bit integer.
_MOST_BAG_EDGES = 2**25


class SortedEdges:
    """A graph sorted by target, with int32 CSR arrays for both directions.

    Without `weights`, it gets PyG's loops and weights.
    """

    def __init__(self, edges: Edges, weights: Tensor | None = None) -> None:
        self.num_nodes, edge_index = edges.num_nodes, edges.edge_index
        if weights is None:
            edge_index, weights = gcn_norm(edge_index, num_nodes=edges.num_nodes, dtype=torch.float32)
        order = (edge_index[1] * self.num_nodes + edge_index[0]).argsort()
        self.edge_index, self.weights = edge_index[:, order], weights[order]
        self.sources, self.targets = self.edge_index.int()
        self.offsets = self._offsets_of(self.targets)

        by_source, order = self.sources.sort(stable=True)
        self._by_source = order.int()
        self.targets_by_source = self.targets[order]
        self.offsets_by_source = self._offsets_of(by_source)

    def rows(self, values: Tensor, transpose: bool) -> tuple[Tensor, Tensor, Tensor]:
        if not transpose:
            return self.offsets, self.sources, values
        moved = self._weights_by_source if values is self.weights else values.index_select(0, self._by_source)
        return self.offsets_by_source, self.targets_by_source, moved

    @cached_property
    def _weights_by_source(self) -> Tensor:
        return self.weights.index_select(0, self._by_source)

    def sum_by_target(self, values: Tensor) -> Tensor:
        if values.is_cuda:
            return values.new_zeros(self.num_nodes).index_add_(0, self.targets, values)
        return torch.segment_reduce(values, "sum", offsets=self.offsets, unsafe=True)

    def _offsets_of(self, sorted_ends: Tensor) -> Tensor:
        nodes = torch.arange(self.num_nodes + 1, dtype=torch.int32, device=sorted_ends.device)
        return torch.searchsorted(sorted_ends, nodes, out_int32=True)


class Products:
    """`spmm` and `edge_dot` on one graph, in the features' dtype where torch has that, else in float32."""

    def __init__(self, edges: SortedEdges) -> None:
        self.edges = edges
        self._unsupported: set[tuple[str, torch.dtype]] = set()

    def spmm(self, values: Tensor, x: Tensor, transpose: bool = False) -> Tensor:
        offsets, columns, values = self.edges.rows(values, transpose)
        return self._run(self._spmm, (offsets, columns), values.to(x.dtype), x).to(x.dtype)

    def edge_dot(self, of_targets: Tensor, of_sources: Tensor) -> Tensor:
        return self._run(self._edge_dot, (), of_targets, of_sources).float()

    def _run(self, kernel: Callable[..., Tensor], indices: tuple[Tensor, ...], *floats: Tensor) -> Tensor:
        key = (kernel.__name__, floats[0].dtype)
        if key not in self._unsupported:
            try:
                return kernel(*indices, *(tensor.detach() for tensor in floats))
            except RuntimeError as error:
                if floats[0].dtype == torch.float32 or isinstance(error, torch.OutOfMemoryError):
                    raise
                self._unsupported.add(key)
        return kernel(*indices, *(tensor.detach().float() for tensor in floats))

    def _spmm(self, offsets: Tensor, columns: Tensor, values: Tensor, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _edge_dot(self, of_targets: Tensor, of_sources: Tensor) -> Tensor:
        raise NotImplementedError


class CsrProducts(Products):
    """The vendor's library (cuSPARSE or MKL) through `torch.sparse`."""

    def _spmm(self, offsets: Tensor, columns: Tensor, values: Tensor, x: Tensor) -> Tensor:
        return self._matrix(offsets, columns, values) @ x

    def _edge_dot(self, of_targets: Tensor, of_sources: Tensor) -> Tensor:
        pattern = self._pattern.to(of_targets.dtype)
        return torch.sparse.sampled_addmm(pattern, of_targets, of_sources.T, beta=0).values()

    @cached_property
    def _pattern(self) -> Tensor:
        return self._matrix(*self.edges.rows(self.edges.weights, transpose=False))

    def _matrix(self, offsets: Tensor, columns: Tensor, values: Tensor) -> Tensor:
        size = self.edges.num_nodes
        return torch.sparse_csr_tensor(offsets, columns, values, (size, size), check_invariants=False)


class BagProducts(Products):
    """`embedding_bag` is an SpMM, and the gradient of its weights is a dot product per edge."""

    def _spmm(self, offsets: Tensor, columns: Tensor, values: Tensor, x: Tensor) -> Tensor:
        return embedding_bag(
            columns, x, offsets, mode="sum", per_sample_weights=values, include_last_offset=True
        )

    def _edge_dot(self, of_targets: Tensor, of_sources: Tensor) -> Tensor:
        edges, kernel = self.edges, torch.ops.aten._embedding_bag_per_sample_weights_backward.default
        if len(edges.sources) <= _MOST_BAG_EDGES:
            return kernel(of_targets, of_sources, edges.sources, edges.offsets, edges.targets, 0)
        parts = zip(edges.sources.split(_MOST_BAG_EDGES), edges.targets.split(_MOST_BAG_EDGES), strict=True)
        return torch.cat([kernel(of_targets, of_sources, j, edges.offsets, i, 0) for j, i in parts])


PRODUCTS = {"composed": CsrProducts, "bag": BagProducts}


class BagSum:
    """`embedding_bag` at its quickest: each direction has its weights stored in order, or has none."""

    def __init__(self, edges: SortedEdges, is_weighted: bool) -> None:
        self._lists = [edges.rows(edges.weights, transpose) for transpose in (False, True)]
        self._is_weighted = is_weighted

    def product(self, x: Tensor, transpose: bool = False) -> Tensor:
        offsets, columns, values = self._lists[transpose]
        weights = values if self._is_weighted else None
        return embedding_bag(
            columns, x, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
        )

    def with_gradient(self, x: Tensor) -> Tensor:
        return _BagSum.apply(self, x)


class _BagSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bag: BagSum, x: Tensor) -> Tensor:
        ctx.bag = bag
        return bag.product(x.detach())  # For a leaf, torch would also prepare its own backward pass.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.bag.product(grad, transpose=True)


class Spmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, products: Products, values: Tensor, x: Tensor) -> Tensor:
        ctx.products, ctx.values, ctx.x = products, values, x
        return products.spmm(values, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_values = ctx.products.edge_dot(grad, ctx.x) if ctx.needs_input_grad[1] else None
        return None, grad_values, ctx.products.spmm(ctx.values, grad, transpose=True)


class EdgeDot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, products: Products, of_targets: Tensor, of_sources: Tensor) -> Tensor:
        ctx.products, ctx.of_targets, ctx.of_sources = products, of_targets, of_sources
        return products.edge_dot(of_targets, of_sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        spmm = ctx.products.spmm
        return None, spmm(grad, ctx.of_sources), spmm(grad, ctx.of_targets, transpose=True)
