"""`GCNConv`, `GATConv` and `APPNP` with default arguments beside their peers, forward and backward."""

from functools import cache, partial
from itertools import cycle

import pytest
import torch
import torch_geometric.nn
from torch_geometric.utils import add_remaining_self_loops, remove_self_loops, to_torch_csr_tensor

import fastfagcn as ff

from .agreement import assert_same
from .cases import OURS, Case
from .compiling import ONE_THREAD, as_named
from .graphs import generated_edges
from .layer_peers import Inputs

HEADS, STEPS, TELEPORT = 4, 10, 0.1
ON_CSR = "PyG cached on CSR"
GRAPHS = ["pubmed", "squirrel", "tolokers", "arxiv-like"]


def plan_same_graph(scope):
    compiled = ["PyG compiled"] if scope.on_gpu else ["PyG compiled", f"PyG compiled{ONE_THREAD}"]
    compiled = scope.pick(standard=compiled)
    for graph in scope.graphs(quick=["skewed-100k"], standard=GRAPHS):
        for width in scope.widths(quick=[64], standard=[64]):
            yield Case("gcn", graph, width), [OURS, "PyG", ON_CSR]
            yield Case("gat", graph, width), [OURS, "PyG", "DGL", *compiled]
            # Ten steps over an edge_index take PyG most of a minute on the largest graph.
            is_slow = graph == "arxiv-like" and not scope.on_gpu and scope.name != "full"
            yield Case("appnp", graph, width), [OURS, ON_CSR] if is_slow else [OURS, "PyG", ON_CSR]


def plan_new_graph(scope):
    standard = ["batch-of-32", "sampled-10k", "sampled-100k", "skewed-100k"]
    for graph in scope.pick(["batch-of-32"], standard, full=["skewed-1M"]) if not scope.own_graphs else ():
        for width in scope.widths(quick=[64], standard=[64]):
            for layer in ("gcn", "gat", "appnp"):
                yield Case(f"{layer}-new-graph", graph, width), [OURS, "PyG"]


def new_conv(package, case, device, **options):
    """The same weights on every call."""
    torch.manual_seed(0)
    layer, width = case.group.removesuffix("-new-graph"), case.width
    if layer == "gcn":
        return package.GCNConv(width, width, **options).to(device)
    if layer == "appnp":
        return package.APPNP(STEPS, TELEPORT, **options)
    if width % HEADS:
        pytest.skip(f"the width is not a multiple of {HEADS} heads")
    return package.GATConv(width, width // HEADS, HEADS, **options).to(device)


def forward_backward(forward, parameters, inputs):
    out = forward(inputs.x)
    gradients = torch.autograd.grad(out, (inputs.x, *parameters), inputs.grad_out)
    return out, *gradients


def call_of_conv(conv, edge_index, inputs):
    return partial(forward_backward, lambda x: conv(x, edge_index), list(conv.parameters()), inputs)


def call_of_dgl(conv, edge_index, inputs):
    """DGL's own GATConv, with the weights of `conv`."""
    dgl = pytest.importorskip("dgl")
    try:
        graph = dgl.graph(tuple(edge_index.int()), num_nodes=len(inputs.x))
        graph.create_formats_()
    except dgl.DGLError as error:
        pytest.skip(f"DGL cannot use this device: {error}")
    layer = pytest.importorskip("dgl.nn").GATConv(
        conv.in_channels, conv.out_channels, HEADS, allow_zero_in_degree=True
    )
    layer.attn_l, layer.attn_r, layer.bias, layer.fc.weight = conv.parameters()
    return partial(forward_backward, lambda x: layer(graph, x).flatten(1), list(conv.parameters()), inputs)


def call_of_peer(peer, case, device, edges, inputs):
    new_pyg_conv = partial(new_conv, torch_geometric.nn, case, device)
    if peer == "PyG":
        return call_of_conv(new_pyg_conv(), edges.edge_index, inputs)
    if peer == ON_CSR:
        # Repeated edges add up to a weight, and PyG would add its loops to any that the matrix has.
        entries = remove_self_loops(edges.edge_index)[0].flip(0)
        matrix = to_torch_csr_tensor(entries, torch.ones_like(entries[0]).float(), edges.num_nodes)
        return call_of_conv(new_pyg_conv(cached=True), matrix, inputs)
    # The other peers get their loops beforehand, and their edges sorted by target.
    edge_index = add_remaining_self_loops(edges.edge_index, num_nodes=edges.num_nodes)[0]
    edge_index, conv = edge_index[:, edge_index[1].argsort(stable=True)], new_pyg_conv(add_self_loops=False)
    if peer == "DGL":
        return call_of_dgl(conv, edge_index, inputs)
    forward = as_named(lambda x: conv(x, edge_index), peer, device)
    return partial(forward_backward, forward, list(conv.parameters()), inputs)


def check_against_ours(case, device, edges, inputs):
    """Our result on a prepared graph, which the tests hold to PyG's in float64."""
    graph = ff.Graph(edges.edge_index, edges.num_nodes)
    return lambda result: assert_same(result, call_of_conv(new_conv(ff, case, device), graph, inputs)())


@pytest.mark.plan.with_args(plan_same_graph)
def test_same_graph(case, peer, device, edges, inputs, measure):
    check = check_against_ours(case, device, edges, inputs)
    if peer == OURS:  # A graph chooses its visiting order on its eighth use.
        measure(call_of_conv(new_conv(ff, case, device), edges.edge_index, inputs), check=check, warm_ups=9)
        ff.graph_cache.clear()
    else:
        measure(call_of_peer(peer, case, device, edges, inputs), check=check)


@pytest.mark.plan.with_args(plan_new_graph)
def test_new_graph(case, peer, device, shared, measure):
    # The cache has forgotten each graph by the time that it comes round again.
    seeds = range(ff.graph_cache.max_entries + 2)
    graphs = shared("stream", lambda: [generated_edges(case.graph, device, seed=seed) for seed in seeds])
    inputs_for = cache(lambda num_nodes: Inputs.random(num_nodes, case.width, case.dtype, device))
    conv = new_conv(ff if peer == OURS else torch_geometric.nn, case, device)
    calls = cycle([call_of_conv(conv, edges.edge_index, inputs_for(edges.num_nodes)) for edges in graphs])
    ff.graph_cache.clear()
    check = check_against_ours(case, device, graphs[0], inputs_for(graphs[0].num_nodes))
    measure(lambda: next(calls)(), check=check)
    assert ff.graph_cache.info().hits == 0
    ff.graph_cache.clear()
