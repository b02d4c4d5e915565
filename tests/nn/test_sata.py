import copy
import pickle

import pytest
import torch
from torch.nn import functional

from fastfagcn.graph.graph import Graph
from fastfagcn.nn import sata_graph
from fastfagcn.nn.features import SparseFeatures
from fastfagcn.nn.sata import SATA
from fastfagcn.reference import sata as reference
from tests.pairwise_cases import LargestTensor
from tests.tolerance import assert_matches
from tests.torchscript import needs_torchscript

NODES = 45
VARIANTS = {
    "default": {},
    "no pruning": {"prune": False},
    "no augmentation": {"augment": False},
    "neither": {"prune": False, "augment": False},
    "table, reversed, no loops": {
        "topology_start": "table",
        "direction": "target_to_source",
        "loop_weight": 0,
    },
    "undirected, attributes only": {"direction": "undirected", "topology_weight": 0, "threshold": 0.8},
    "deep": {"num_layers": 3, "step_size": 3, "loop_weight": 0.5, "added_weight": 1},
}


def problem(dtype=torch.float32, device="cpu", nodes=NODES, **options):
    """A model, features with zero rows, and edges with loops and repeats that leave three nodes isolated."""
    options = {"added_weight": 0.3, "threshold": 0.1, **options}
    model = SATA(6, 10, 3, num_nodes=nodes, **options).to(device, dtype).eval()
    x = torch.randn(nodes, 6, dtype=dtype, device=device)
    x[[1, -1]] = 0
    return model, x, torch.randint(nodes - 3, (2, 5 * nodes), device=device)


def scoring(model):
    names = ("prune", "augment", "topology_weight", "added_weight", "threshold")
    return {name: getattr(model, name) for name in names}


def dense_embeddings(model, x, edge_index, depth):
    adjacency = x.new_zeros(len(x), len(x))
    if model.direction != "target_to_source":
        adjacency[edge_index[1], edge_index[0]] = 1
    if model.direction != "source_to_target":
        adjacency[edge_index[0], edge_index[1]] = 1
    adjacency.fill_diagonal_(0)
    encoded = model.encoder(x)
    start = (encoded[:, :10] + model.attribute_bias).relu()
    topology = encoded[:, 10:] if model.table is None else model.table
    weights = [layer.weight.T for layer in model.layers[:depth]]
    options = {"loop_weight": model.loop_weight, "step_size": model.step_size, **scoring(model)}
    return *reference.embeddings(start, topology, adjacency, weights, **options), adjacency


def dense_logits(model, x, edge_index):
    u, z, _ = dense_embeddings(model, x, edge_index, model.num_layers)
    return model.classifier(
        model.output_scale * torch.cat([reference.unit_rows(u), reference.unit_rows(z)], dim=1)
    )


def logits_and_gradients(model, x, graph, function=None):
    logits = (model if function is None else function)(x, graph)
    return logits, *torch.autograd.grad(logits.square().sum(), list(model.parameters()))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_dense(device, variant, dtype):
    model, x, edge_index = problem(dtype, device, **VARIANTS[variant])
    wide = copy.deepcopy(model).double()
    found = logits_and_gradients(model, x, model.prepare(edge_index, NODES))
    expected = logits_and_gradients(wide, x.double(), edge_index, lambda *inputs: dense_logits(wide, *inputs))
    for name, actual, exact in zip(["logits", *dict(model.named_parameters())], found, expected, strict=True):
        assert_matches(actual, exact, name=name)


def test_embeddings_are_the_dense_ones_and_can_be_trained(device):
    model, x, edge_index = problem(torch.float64, device)
    found, expected = model.embeddings(x, edge_index), dense_embeddings(model, x, edge_index, 2)[:2]
    for actual, exact in zip(found, expected, strict=True):
        assert_matches(actual, exact)
        gradients = [
            torch.autograd.grad(each.square().sum(), model.encoder.weight, retain_graph=True)[0]
            for each in (actual, exact)
        ]
        assert_matches(*gradients)
    assert not torch.equal(model.train().embeddings(x, edge_index)[0], found[0])  # Dropout is on.


def test_gradcheck():
    model, x, edge_index = problem(torch.float64, nodes=9)
    graph, names = model.prepare(edge_index, 9), list(dict(model.named_parameters()))

    def function(x, *parameters):
        return torch.func.functional_call(model, dict(zip(names, parameters, strict=True)), (x, graph))

    inputs = (torch.randn_like(x).requires_grad_(), *model.parameters())
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("layer", [0, 1, -1])
@pytest.mark.parametrize("variant", ["deep", "no pruning", "no augmentation", "table, reversed, no loops"])
def test_learned_graph_is_the_dense_one(device, variant, layer, monkeypatch):
    monkeypatch.setattr(sata_graph, "_TILE_SIDE", {"cpu": 16})
    model, x, edge_index = problem(torch.float64, device, **VARIANTS[variant])
    u, z, adjacency = dense_embeddings(model, x, edge_index, layer % model.num_layers)
    expected = reference.learned_adjacency(u, z, adjacency, **scoring(model)) if layer else adjacency
    expected = expected.detach().fill_diagonal_(0)

    model.train()  # Reading the graph uses no dropout in either mode.
    learned = model.learned_graph(x, edge_index, layer=layer, num_added=NODES**2)
    found = torch.zeros_like(expected).index_put_(tuple(learned.edge_index.flip(0)), learned.kept_weight)
    found.index_put_(tuple(learned.added_edge_index.flip(0)), learned.added_weight, accumulate=True)
    assert_matches(found, expected)
    assert (learned.added_weight > 0).all()

    strongest = model.learned_graph(x, edge_index, layer=layer, num_added=7)
    assert_matches(strongest.added_weight, learned.added_weight.sort(descending=True).values[:7])
    assert_matches(strongest.added_weight, expected[tuple(strongest.added_edge_index.flip(0))])


@pytest.mark.parametrize(
    ("direction", "edges"),
    [
        ("source_to_target", {(0, 1), (2, 1)}),
        ("target_to_source", {(1, 0), (1, 2)}),
        ("undirected", {(0, 1), (2, 1), (1, 0), (1, 2)}),
    ],
)
def test_prepare_drops_loops_and_repeats(direction, edges):
    graph = SATA(1, 1, 1, direction=direction).prepare(torch.tensor([[0, 2, 0, 3], [1, 1, 1, 3]]).int(), 4)
    assert sorted(map(tuple, graph.edge_index.T.tolist())) == sorted(edges)


def test_sparse_features_and_a_pickled_graph(device):
    model, x, edge_index = problem(device=device)
    graph = pickle.loads(pickle.dumps(model.prepare(edge_index.cpu(), NODES))).to(device)
    assert_matches(model(SparseFeatures(x.to_sparse()), graph), model(x, edge_index))


@pytest.mark.parametrize("nodes", [0, 1])
def test_graphs_without_edges(nodes):
    model = SATA(6, 10, 3, loop_weight=0)
    results = logits_and_gradients(model, torch.randn(nodes, 6), torch.zeros(2, 0, dtype=torch.int64))
    assert results[0].shape == (nodes, 3) and all(x.isfinite().all() for x in results)


def test_training_repeats_bit_for_bit(device):
    model, x, edge_index = problem(device=device)
    model.train()
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(logits_and_gradients(model, x, edge_index))
    assert all(map(torch.equal, runs[0], runs[1])) and not torch.equal(runs[0][0], runs[2][0])


def test_learns_classes_that_only_the_neighbours_show(device):
    labels = torch.arange(200, device=device) % 2
    sources, targets = torch.randint(200, (2, 6000), device=device)
    edge_index = torch.stack([sources, targets])[:, labels[sources] != labels[targets]]
    x = torch.randn(200, 6, device=device) + 0.8 * (labels[:, None] - 0.5)
    x[100:] = torch.randn(100, 6, device=device)
    model = SATA(6, 10, 2, dropout=0.1, loop_weight=0).to(device)
    graph, optimizer = model.prepare(edge_index, 200), torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        functional.cross_entropy(model(x, graph)[:150], labels[:150]).backward()
        optimizer.step()
    assert (model.eval()(x, graph).argmax(dim=1) == labels)[150:].float().mean() > 0.85


@pytest.mark.parametrize("start", ["features", "table"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, dtype, start):
    model, x, edge_index = problem(device=device, topology_start=start)
    with torch.autocast(device, dtype):
        logits = model(x, edge_index)
    logits.float().sum().backward()
    assert logits.dtype == dtype and all(p.grad.isfinite().all() for p in model.parameters())
    assert_matches(logits, model(x, edge_index), torch.bfloat16)


def test_compiles_as_one_graph(device):
    model, x, edge_index = problem(device=device)
    graph, compiled = (
        model.prepare(edge_index, NODES),
        torch.compile(model, backend="aot_eager", fullgraph=True),
    )
    pairs = zip(
        logits_and_gradients(model, x, graph, compiled), logits_and_gradients(model, x, graph), strict=True
    )
    for found, expected in pairs:
        assert_matches(found, expected)


def test_no_square_matrix(monkeypatch):
    monkeypatch.setattr(sata_graph, "_TILE_SIDE", {"cpu": 100})
    model, x, edge_index = problem(nodes=600)
    with LargestTensor() as largest:
        logits_and_gradients(model, x, edge_index)
        model.learned_graph(x, edge_index, num_added=100)
    assert largest.elements <= 600 * 20


@pytest.mark.gpu
def test_replays_as_a_cuda_graph():
    model, x, edge_index = problem(device="cuda", nodes=700)
    graph, stream, capture = model.prepare(edge_index, 700), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        logits_and_gradients(model, x, graph)
    with torch.cuda.graph(capture, stream=stream):
        captured = [result.detach() for result in logits_and_gradients(model, x, graph)]
    x.normal_()
    capture.replay()
    for found, expected in zip(captured, logits_and_gradients(model, x, graph), strict=True):
        assert_matches(found, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"added_weight": 1.5},
        {"threshold": -0.1},
        {"topology_weight": float("nan")},
        {"loop_weight": -1},
        {"direction": "both"},
        {"topology_start": "random"},
        {"topology_start": "table"},
        {"num_layers": 0},
        {"dropout": 2},
    ],
    ids=str,
)
def test_bad_settings(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SATA(6, 10, 3, **options)


def test_bad_inputs():
    model, x, edge_index = problem()
    graph = model.prepare(edge_index, NODES)
    reversed_graph = SATA(6, 10, 3, direction="target_to_source").prepare(edge_index, NODES)
    for foreign in (Graph(edge_index, NODES), reversed_graph, graph.with_weights(graph.edge_weight)):
        with pytest.raises(ValueError, match="other conventions"):
            model(x, foreign)
    with pytest.raises(ValueError, match="x has 44 rows, but graph"):
        model(x[1:], graph)
    with pytest.raises(ValueError, match="table is for 7 nodes"):
        SATA(6, 10, 3, topology_start="table", num_nodes=7)(x, graph)
    with pytest.raises(IndexError):
        model.prepare(torch.tensor([[50], [50]]), NODES)
    with pytest.raises(IndexError, match="layer 2"):
        model.learned_graph(x, graph, layer=2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@needs_torchscript
def test_jit_trace_records_one_program_with_and_without_gradients():
    model, x = SATA(4, 8, 3).eval().requires_grad_(False), torch.randn(9, 4, requires_grad=True)
    graph = model.prepare(torch.randint(9, (2, 30)), 9)
    traced = torch.jit.trace(lambda x: model(x, graph), (x,))  # which checks itself under no_grad
    torch.testing.assert_close(traced(2 * x), model(2 * x, graph))


def test_each_node_is_drawn_equally_often():
    drawn = torch.stack([sata_graph.draw_nodes(10, 4, torch.device("cpu"), True) for _ in range(4000)])
    assert (drawn.flatten().bincount(minlength=10) / 4000 - 0.4).abs().max() < 0.03
    fixed = sata_graph.draw_nodes(2**31 - 2**10, 4096, torch.device("cpu"), False)
    assert fixed.min() >= 0 and fixed.max() < 2**31 - 2**10 and abs((fixed % 2).float().mean() - 0.5) < 0.05


def test_drawn_pairs_give_the_dense_model_with_those_columns(device, monkeypatch):
    """The added weights of the drawn columns count n / pairs times, and those of the others not at all."""
    model, x, edge_index = problem(torch.float64, device, pairs_per_node=7)
    counts = sata_graph.draw_nodes(NODES, 7, x.device, False).bincount(minlength=NODES).double() * NODES / 7
    exact = reference.learned_adjacency

    def estimated(u, z, adjacency, **options):
        everywhere = exact(u, z, torch.zeros_like(adjacency), **options)
        return exact(u, z, adjacency, **options) + (counts - 1) * everywhere

    monkeypatch.setattr(reference, "learned_adjacency", estimated)
    found = logits_and_gradients(model, x, edge_index)
    expected = logits_and_gradients(model, x, edge_index, lambda *inputs: dense_logits(model, *inputs))
    for actual, wanted in zip(found, expected, strict=True):
        assert_matches(actual, wanted)


def test_draws_follow_the_seed_in_training_and_stay_fixed_in_evaluation(device):
    model, x, edge_index = problem(device=device, pairs_per_node=7, dropout=0.0)
    graph = model.prepare(edge_index, NODES)
    assert torch.equal(model(x, graph), model(x, graph))
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_matches(compiled(x, graph), model(x, graph))
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(model.train()(x, graph))
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])
    model.pairs_per_node = NODES
    everyone = model(x, graph)
    model.pairs_per_node = None
    assert torch.equal(everyone, model(x, graph))
    with pytest.raises(ValueError, match="pairs_per_node must be at least 1"):
        SATA(2, 2, 2, pairs_per_node=0)


def test_with_drawn_pairs_only_their_edges_are_searched(monkeypatch):
    monkeypatch.setattr(sata_graph, "_TILE_SIDE", {"cpu": 4})
    model, x, edge_index = problem(torch.float64)
    everything = model.learned_graph(x, edge_index, num_added=NODES**2)
    model.pairs_per_node = 9
    some = model.learned_graph(x, edge_index, num_added=NODES**2)
    is_drawn = torch.isin(everything.added_edge_index[0], sata_graph.draw_nodes(NODES, 9, x.device, False))
    assert 0 < is_drawn.sum() < len(is_drawn)
    assert set(map(tuple, some.added_edge_index.T.tolist())) == set(
        map(tuple, everything.added_edge_index[:, is_drawn].T.tolist())
    )
    assert_matches(some.added_weight, everything.added_weight[is_drawn])
