"""The calls that are checked. A new op needs one line in `CASES`."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.interface import GATE_KINDS
from fastfagcn.ops.fa_aggregate import fa_aggregate
from fastfagcn.ops.fa_coefficients import fa_coefficients
from fastfagcn.ops.fa_stack import fa_stack
from fastfagcn.ops.feature_dropout import dropout, relu_dropout
from fastfagcn.ops.frequency_filter import frequency_filter
from fastfagcn.ops.gate_coefficients import gate_coefficients
from fastfagcn.ops.gated_aggregate import gated_aggregate
from fastfagcn.ops.gram_bce_loss import gram_bce_loss
from fastfagcn.ops.gram_residual import gram_residual_loss, gram_residual_matmul
from fastfagcn.ops.operands import dropout_seed
from fastfagcn.ops.pairwise_logsumexp import pairwise_logsumexp
from fastfagcn.ops.pairwise_matmul import pairwise_matmul
from fastfagcn.ops.sparse_products import edge_dot, row_sums, spmm
from fastfagcn.ops.unit_rows import unit_rows
from fastfagcn.reference.dropout import dropout_factors

NODES = 601
_EDGES = 9000  # enough for a GPU to choose an order for its rows
_HUB_EDGES = 700  # enough for every backend to split the row
_HEADS = 3
_GATES = [gate for gate in GATE_KINDS if gate]


def awkward_edges() -> Tensor:
    """A directed graph with a hub in each direction, loops, repeated edges and isolated nodes."""
    edge_index = torch.randint(NODES - 10, (2, _EDGES), generator=torch.Generator().manual_seed(0))
    edge_index[1, :_HUB_EDGES], edge_index[0, -_HUB_EDGES:] = 1, 2
    return edge_index


class Inputs:
    """Makes the arguments of one call. The reference gets the same numbers as a backend, but in float64."""

    def __init__(self, backend: str, device: torch.device, dtype: torch.dtype, width: int, exact: bool):
        self.backend, self.device, self.width = "reference" if exact else backend, device, width
        self.dtype = torch.float64 if exact else dtype
        self.graph = Graph(awkward_edges().to(device), NODES)
        self.leaves: list[Tensor] = []  # whose gradients are compared too
        self._rounded_to, self._generator = dtype, torch.Generator().manual_seed(0)

    def numbers(self, *shape: int, scale: float = 1.0, step: float = 0.0) -> Tensor:
        """Normally distributed ones, and with a `step` multiples of it."""
        values = scale * torch.randn(shape, generator=self._generator, dtype=torch.float64)
        if step:
            values = (values / step).round() * step
        return values.to(self._rounded_to).to(self.device, self.dtype)

    def trained(self, *shape: int, scale: float = 1.0, step: float = 0.0) -> Tensor:
        self.leaves.append(self.numbers(*shape, scale=scale, step=step).requires_grad_())
        return self.leaves[-1]

    def features(self, *batch: int) -> Tensor:
        return self.trained(*batch, NODES, self.width)

    def points(self) -> Tensor:
        """Features whose dot products are of about unit size."""
        return self.trained(NODES, self.width, scale=self.width**-0.25)

    def weighted_graph(self) -> Graph:
        return self.graph.with_weights(self.trained(self.graph.num_edges))

    def gate_bias_and_eps(self) -> tuple[Tensor, Tensor, Tensor]:
        """They are cut from one tensor, since a lone gradient may happen to cancel to less than its error."""
        both_rows, bias, eps = self.trained(2 * self.width + 2, scale=self.width**-0.5).split(
            [2 * self.width, 1, 1]
        )
        return both_rows.view(2, -1), bias, eps

    def scores(self, *heads: int, with_edges: bool) -> dict[str, Any]:
        """On a grid, so that no rounding decides on which side of a relu's kink their sum falls."""
        counts = {"target_score": NODES, "source_score": NODES}
        counts |= {"edge_score": self.graph.num_edges} if with_edges else {}
        return {name: self.trained(count, *heads, step=1 / 64) for name, count in counts.items()}

    def call(self, op: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
        return op(*arguments, **options, backend=self.backend)


def _layer(given: Inputs, *batch: int, dropout: float = 0.0, graph: Graph | None = None) -> Tensor:
    x, x0, (gate, bias, eps) = given.features(*batch), given.features(*batch), given.gate_bias_and_eps()
    return given.call(fa_aggregate, x, graph or given.graph, gate, bias, x0, eps, dropout)


def _stack(given: Inputs) -> Tensor:
    gates, biases, _ = zip(*(given.gate_bias_and_eps() for _ in range(3)), strict=True)
    return given.call(fa_stack, given.features(), given.graph, gates, biases, 0.25, 0.5)


def _gated(given: Inputs, gate: str) -> Tensor:
    scores = given.scores(with_edges=False)
    return given.call(gated_aggregate, given.features(), given.graph, gate=gate, **scores)


def _gated_with_everything(given: Inputs, gate: str) -> Tensor:
    values, scores = given.trained(NODES, _HEADS, given.width), given.scores(_HEADS, with_edges=True)
    return given.call(gated_aggregate, values, given.weighted_graph(), gate=gate, dropout=0.5, **scores)


def _dot_product_attention(given: Inputs) -> Tensor:
    queries, keys, values = (
        given.trained(NODES, _HEADS, given.width, scale=given.width**-0.25) for _ in range(3)
    )
    scores = given.call(edge_dot, queries, keys, given.graph)
    options = {"gate": "softmax", "edge_score": scores, "negative_slope": 1.0}
    return given.call(gated_aggregate, values, given.graph, None, None, **options)


def _coefficients(given: Inputs, gate: str) -> Tensor:
    return gate_coefficients(given.graph, gate=gate, **given.scores(_HEADS, with_edges=True))


def _bipartite(given: Inputs) -> Tensor:
    edge_index, targets = awkward_edges().to(given.device), NODES // 3
    edge_index[1] %= targets
    return given.call(spmm, given.features(), Graph.bipartite(edge_index, NODES, targets, normalize="mean"))


def _pairwise_relu(given: Inputs) -> Tensor:
    """The scores are exact multiples of 1/16, and the shift keeps them off the kink."""
    points = given.trained(NODES, given.width, scale=0.5, step=1 / 4)
    return given.call(pairwise_matmul, points, points, given.features(), "relu", shift=-1 / 32)


def _logsumexp_of_one_view(given: Inputs) -> Tensor:
    """Scores reach the hundreds, where exp overflows. They are exact, so that no rounding moves a weight."""
    points = given.trained(NODES, given.width, scale=2.0, step=1 / 4)
    return given.call(pairwise_logsumexp, points, points, skip_diagonal=True)


def _halved_plainly(x: Tensor) -> Tensor:
    """Dropout of half of the elements, with the kernel's mask."""
    seed = dropout_seed(0.5, x.device)
    assert seed is not None
    return x * dropout_factors(x.numel(), seed, 0.5, x.dtype).view_as(x)


def _feature_dropout(given: Inputs) -> Tensor:
    x = given.features()
    return _halved_plainly(x) if given.backend == "reference" else dropout(x, 0.5)


def _relu_dropout(given: Inputs) -> Tensor:
    x, base = given.features().clone(), given.features()  # It may overwrite x.
    return base + _halved_plainly(x.relu()) if given.backend == "reference" else relu_dropout(x, 0.5, base)


def _drop_in(given: Inputs, module: str, name: str, *options: Any) -> Tensor:
    """The reference is PyG's own layer. PyG is imported only here, so that its failure is a finding."""
    if given.backend == "reference":
        layer = getattr(import_module("torch_geometric.nn"), name)(*options)
    else:
        layer = getattr(import_module(f"fastfagcn.nn.pyg.{module}"), name)(*options, backend=given.backend)
    parameters = {
        key: given.trained(*each.shape, scale=given.width**-0.5) for key, each in layer.named_parameters()
    }
    features = [given.features() for _ in range(2 if name == "FAConv" else 1)]
    return torch.func.functional_call(layer, parameters, (*features, awkward_edges().to(given.device)))


CASES: dict[str, Callable[[Inputs], Tensor]] = {
    "fa_aggregate": _layer,
    "fa_aggregate, dropout, trained weights": lambda i: _layer(i, dropout=0.5, graph=i.weighted_graph()),
    "fa_aggregate, batch, tuned order": lambda i: _layer(i, 2, graph=i.graph.tune(i.width)),
    "fa_stack": _stack,
    "fa_coefficients": lambda i: i.call(fa_coefficients, i.features(), i.graph, *i.gate_bias_and_eps()[:2]),
    **{f"gated_aggregate, {gate}": partial(_gated, gate=gate) for gate in _GATES},
    **{
        f"gated_aggregate, {gate}, heads, edge term, dropout": partial(_gated_with_everything, gate=gate)
        for gate in _GATES
    },
    **{f"gate_coefficients, {gate}": partial(_coefficients, gate=gate) for gate in _GATES},
    "spmm, transposed, dropout": lambda i: i.call(
        spmm, i.features(), i.weighted_graph(), transpose=True, dropout=0.5
    ),
    "spmm, bipartite": _bipartite,
    "frequency_filter": lambda i: i.call(frequency_filter, i.features(), i.graph, 0.25, "high", order=2),
    "edge_dot": lambda i: i.call(edge_dot, i.features(), i.features(), i.graph),
    "edge_dot, heads, into gated_aggregate": _dot_product_attention,
    "row_sums": lambda i: i.call(row_sums, i.weighted_graph(), dtype=i.dtype),
    "pairwise_matmul, no link": lambda i: i.call(pairwise_matmul, i.points(), i.points(), i.features(), None),
    "pairwise_matmul, relu": _pairwise_relu,
    "pairwise_matmul, sigmoid": lambda i: i.call(
        pairwise_matmul, i.points(), i.points(), i.features(), "sigmoid"
    ),
    "gram_residual_matmul": lambda i: i.call(
        gram_residual_matmul, i.points(), i.weighted_graph(), i.features()
    ),
    "gram_residual_loss": lambda i: i.call(
        gram_residual_loss, i.trained(NODES, i.width, scale=1 / 16), i.weighted_graph()
    ),
    # In float16, the mean's gradient would be too small to compare.
    "gram_bce_loss": lambda i: NODES * i.call(gram_bce_loss, i.points(), i.graph, pos_weight=40.0),
    "pairwise_logsumexp": lambda i: i.call(pairwise_logsumexp, i.points(), i.points()),
    "pairwise_logsumexp, q is k, large scores": _logsumexp_of_one_view,
    "unit_rows": lambda i: (functional.normalize if i.backend == "reference" else unit_rows)(i.features()),
}
# On a GPU, torch's own op does the work of these.
CPU_CASES: dict[str, Callable[[Inputs], Tensor]] = {
    "dropout": _feature_dropout,
    "relu_dropout": _relu_dropout,
}
DROP_IN_CASES: dict[str, Callable[[Inputs], Tensor]] = {
    "FAConv": lambda i: _drop_in(i, "fa_conv", "FAConv", i.width),
    "GCNConv": lambda i: _drop_in(i, "gcn_conv", "GCNConv", i.width, i.width),
    "GATConv": lambda i: _drop_in(i, "gat_conv", "GATConv", i.width, i.width, _HEADS),
    "APPNP": lambda i: _drop_in(i, "appnp", "APPNP", 3, 0.1),
}
