"""The sparse operations other than the layer, and `spmm` beside `embedding_bag` at many widths."""

from functools import partial
from itertools import product

import pytest
import torch
from torch_geometric.utils import scatter, softmax

import fastfagcn as ff

from .agreement import assert_same
from .cases import OURS, Case
from .layer_peers import EPS, node_scores, tuned_graph
from .sparse_peers import PRODUCTS, BagSum, EdgeDot, SortedEdges, Spmm

# Operations on scalars per edge have no sparse product to hand to a library.
PEERS = {
    "spmm": ["PyG", *PRODUCTS],
    "spmm, trained weights": ["PyG", *PRODUCTS],
    "frequency_filter, order 2": ["PyG", *PRODUCTS],
    "edge_dot": ["PyG", *PRODUCTS],
    "fa_coefficients": ["PyG"],
    "gate_coefficients, softmax": ["PyG"],
    "row_sums": ["PyG"],
}
SPMM_GRAPHS = ("pubmed", "photo", "tolokers", "arxiv-like")
WEIGHTS = ("no weights", "normalised", "given weights")


def plan(scope):
    small = "arxiv-like" if scope.on_gpu else "skewed"
    for graph in scope.graphs(
        quick=[small], standard=["pubmed", small], gpu=[small], full=["cora", "arxiv-like"]
    ):
        for width in scope.widths(quick=[64], standard=[64], full=[16, 256]):
            for operation, peers in PEERS.items():
                yield Case("ops", graph, width, detail=operation), [OURS, *peers]


def _scores(inputs):
    """For four heads, as targets and as sources."""
    return inputs.x[:, :4].contiguous(), inputs.x0[:, :4].contiguous()


def our_operations(edges, inputs, weights):
    graph = tuned_graph(edges, inputs)
    # Given the peers' order of edges, results per edge line up with theirs.
    as_sorted = ff.Graph(edges.edge_index, edges.num_nodes, self_loops=False, normalize=False)
    as_sorted.tune(inputs.x.shape[1])
    x, other, gate = inputs.x, inputs.x0, inputs.gate
    return {
        "spmm": lambda: ff.spmm(x, graph),
        "spmm, trained weights": lambda: ff.spmm(x, as_sorted.with_weights(weights)),
        "frequency_filter, order 2": lambda: ff.frequency_filter(x, graph, EPS, kind="high", order=2),
        "edge_dot": lambda: ff.edge_dot(x, other, as_sorted),
        "fa_coefficients": lambda: ff.fa_coefficients(x, as_sorted, gate),
        "gate_coefficients, softmax": lambda: ff.gate_coefficients(
            as_sorted, *_scores(inputs), gate="softmax"
        ),
        "row_sums": lambda: ff.row_sums(as_sorted.with_weights(weights)),
    }


def peer_operations(peer, edges, inputs, weights):
    x, other, gate = inputs.x, inputs.x0, inputs.gate
    sources, targets = edges.edge_index

    def spmm(values, rows):
        return scatter(rows.index_select(0, sources) * values[:, None], targets, 0, edges.num_nodes)

    def edge_dot(of_targets, of_sources):
        return (of_targets.index_select(0, targets) * of_sources.index_select(0, sources)).sum(1)

    if peer in PRODUCTS:
        spmm, edge_dot = (partial(function.apply, PRODUCTS[peer](edges)) for function in (Spmm, EdgeDot))

    def high_pass(rows):
        return torch.sub(rows * EPS, spmm(edges.weights, rows))

    def coefficients():
        of_targets, of_sources = node_scores(x, gate)
        return torch.tanh(of_targets.index_select(0, targets) + of_sources.index_select(0, sources))

    def attention():
        of_targets, of_sources = _scores(inputs)
        scores = of_targets.index_select(0, targets) + of_sources.index_select(0, sources)
        return softmax(torch.nn.functional.leaky_relu(scores, 0.2), targets, num_nodes=edges.num_nodes)

    return {
        "spmm": lambda: spmm(edges.weights, x),
        "spmm, trained weights": lambda: spmm(weights, x),
        "frequency_filter, order 2": lambda: high_pass(high_pass(x)),
        "edge_dot": lambda: edge_dot(x, other),
        "fa_coefficients": coefficients,
        "gate_coefficients, softmax": attention,
        "row_sums": lambda: scatter(weights, targets, 0, edges.num_nodes),
    }


@pytest.mark.plan.with_args(plan)
def test_operation(case, peer, edges, inputs, shared, measure):
    sorted_edges = shared("sorted edges", lambda: SortedEdges(edges))
    weights = shared("trained weights", lambda: sorted_edges.weights.clone().requires_grad_())
    ours = shared("our operations", lambda: our_operations(sorted_edges, inputs, weights), inputs)[
        case.detail
    ]
    grad_out = torch.randn_like(ours())

    def forward_backward(operation):
        out = operation()
        leaves = (inputs.x, inputs.x0, inputs.gate, weights)
        grads = torch.autograd.grad(out, leaves, grad_out, allow_unused=True)
        return out, *(grad for grad in grads if grad is not None)

    operation = ours if peer == OURS else peer_operations(peer, sorted_edges, inputs, weights)[case.detail]
    measure(
        partial(forward_backward, operation), check=lambda found: assert_same(found, forward_backward(ours))
    )


def spmm_plan(scope):
    graphs = scope.graphs(quick=["skewed"], standard=SPMM_GRAPHS, full=["cora"])
    widths = scope.widths(quick=[64], standard=[16, 32, 64, 128, 256])
    for graph, width, weights, group in product(graphs, widths, WEIGHTS, ("spmm-forward", "spmm")):
        yield Case(group, graph, width, detail=weights), [OURS, "bag"]


def _weighted(edges, weights):
    """One matrix twice: as our graph of the edges in their given order, and sorted for the bag."""
    edge_index, nodes = edges.edge_index, edges.num_nodes
    if weights == "normalised":
        return ff.Graph(edge_index, nodes), SortedEdges(edges)
    values = torch.rand(edge_index.shape[1], device=edge_index.device)
    graph = ff.Graph(edge_index, nodes, values if weights == "given weights" else None, False, False)
    return graph, SortedEdges(edges, values)


@pytest.mark.plan.with_args(spmm_plan)
def test_spmm(case, peer, edges, inputs, shared, measure):
    graph, sorted_edges = shared(case.detail, lambda: _weighted(edges, case.detail))
    graph = shared(f"tuned, {case.detail}", lambda: graph.tune(case.width), case.width)
    bag = BagSum(sorted_edges, is_weighted=case.detail != "no weights")

    constant = inputs.x.detach()

    def ours(x):
        return ff.spmm(x, graph)

    def forward_backward(function):
        out = function(inputs.x)
        return out, *torch.autograd.grad(out, inputs.x, inputs.grad_out)

    def forward(function):
        return (function(constant),)

    run, theirs = (forward_backward, bag.with_gradient) if case.group == "spmm" else (forward, bag.product)
    timed, other = (ours, theirs) if peer == OURS else (theirs, ours)
    measure(partial(run, timed), check=lambda found: assert_same(found, run(other)))
