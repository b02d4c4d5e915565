"""GCNConv, GATConv and APPNP give PyG's results, whatever the graph and the options."""

import inspect

import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric import EdgeIndex
from torch_geometric.typing import WITH_TORCH_SPARSE, SparseTensor
from torch_geometric.utils import coalesce, remove_self_loops

import fastfagcn as ff
from tests.drop_in_cases import (
    ARGUMENTS,
    assert_like_pyg,
    each_layer,
    ignores_sparse_warnings,
    results,
    twins,
    weights_for,
)
from tests.fa_conv_cases import NODES, WIDTH, assert_all_match, both_paths, features, small_case, unfuse
from tests.graphs import AWKWARD, edge_lists, random_edges
from tests.ops.test_memory import peak_bytes
from tests.tolerance import assert_matches

pytestmark = ignores_sparse_warnings
FLOWS = st.sampled_from(["source_to_target", "target_to_source"])
LAYOUTS = {"coo": torch.sparse_coo, "csr": torch.sparse_csr}


def as_matrix(edge_index, values, size, layout=torch.sparse_csr):
    matrix = torch.sparse_coo_tensor(edge_index.flip(0), values, (*size, *values.shape[1:])).coalesce()
    return matrix if layout is torch.sparse_coo else matrix.to_sparse(layout=layout)


@settings(max_examples=200)
@given(edge_lists(), st.sampled_from(["GCNConv", "APPNP"]), st.data())
def test_weighted_sums_over_graphs_and_options(graph, name, data):
    def flag():
        return data.draw(st.booleans())

    (edge_index, nodes), form = graph, data.draw(st.sampled_from(["index", "index", "EdgeIndex", *LAYOUTS]))
    options = {
        "normalize": flag(),
        "cached": flag(),
        "aggr": data.draw(st.sampled_from(["add"] * 4 + ["mean"])),
    }
    options["add_self_loops"] = options["normalize"] and flag()
    if name == "GCNConv":
        options |= {"improved": flag(), "bias": flag()}
    # PyG's gradient is NaN at a degree of 0, and it cannot train what it has cached.
    trained = flag() and (not options["normalize"] or (options["add_self_loops"] and not options["cached"]))
    if trained:  # PyG passes a gradient even to the loops that it discards
        edge_index = coalesce(edge_index)
    x, weights = features(nodes, WIDTH), weights_for(edge_index, trained)
    if form in LAYOUTS:
        arguments = (x, as_matrix(edge_index, weights.detach(), (nodes, nodes), LAYOUTS[form]))
    else:
        options["flow"], x = data.draw(FLOWS), features(2, nodes, WIDTH) if flag() else x
        index = EdgeIndex(edge_index, sparse_size=(nodes, nodes)) if form == "EdgeIndex" else edge_index
        arguments = (x, index, weights if flag() else None)
    if name == "APPNP":  # Unnormalised, it can reach 1e5, where the loss's sine has lost five digits.
        with torch.no_grad():
            x /= twins(name, **options)[1](*arguments).norm().clamp(min=1)
    layers = twins(name, **options)
    if flag():
        unfuse(layers[0])
    for _ in range(2):  # the second call finds the graph prepared
        assert_like_pyg(layers, *arguments)


@settings(max_examples=250)
@given(st.integers(1, 12), st.integers(0, 60), st.integers(0, 99), st.data())
def test_attention_over_graphs_and_options(sources, num_edges, seed, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    kind, form = pick("one", "pair", "no targets"), pick("index", "index", "EdgeIndex", *LAYOUTS)
    options = {key: pick(True, False) for key in ("concat", "add_self_loops", "bias", "residual")}
    options |= {"negative_slope": pick(0.2, 0.0, -1.5), "edge_dim": pick(None, 1, 3)}
    options["flow"] = "source_to_target" if form in LAYOUTS else data.draw(FLOWS)
    targets = sources if kind == "one" or options["flow"] == "target_to_source" else pick(1, 5, 14)
    fills = [0.5, torch.randn(options["edge_dim"] or 1, dtype=torch.float64)]
    if form in LAYOUTS and options["edge_dim"] == 3:  # PyG cannot fill a matrix of scalars with a vector
        fills.pop()
    if targets <= sources:  # otherwise PyG's reductions fail
        fills += ["mean", "add", "min", "max", "mul"]
    widths = pick(WIDTH, (WIDTH, WIDTH if kind == "one" else 2))
    layers = twins("GATConv", widths, 3, pick(1, 2, 5), fill_value=pick(*fills), **options)
    x = features(sources, WIDTH)
    x_target = features(targets, WIDTH if widths == WIDTH else widths[1])
    x = {"one": x, "pair": (x, x_target), "no targets": (x, None)}[kind]
    edge_index = random_edges(sources, num_edges, seed, targets)[0]
    edge_attr = features(num_edges, options["edge_dim"] or 1) if pick(True, True, False) else None
    size = (sources, targets) if kind == "no targets" or pick(True, False) else None
    attention = pick(None, True)  # Older versions of PyG's layer return it for False too.
    if form in LAYOUTS:
        has_vectors = edge_attr is not None and form == "coo" and not attention  # PyG cannot return that
        values = edge_attr.detach() if has_vectors else weights_for(edge_index, False)
        edge_index, edge_attr = as_matrix(edge_index, values, (targets, sources), LAYOUTS[form]), None
    elif form == "EdgeIndex":
        edge_index = EdgeIndex(edge_index, sparse_size=(sources, targets))
    if pick(False, False, True):
        unfuse(layers[0])
    assert_like_pyg(layers, x, edge_index, edge_attr, size, attention)


@each_layer
@pytest.mark.parametrize("graph", AWKWARD)
def test_awkward_graphs(name, graph, device):
    edge_index, nodes = AWKWARD[graph]
    assert_like_pyg(twins(name, device=device), features(nodes, WIDTH, device=device), edge_index.to(device))


@each_layer
def test_signatures_seeds_and_checkpoints(name):
    for method in ("__init__", "forward"):
        ours, theirs = (
            [(p.name, p.default) for p in inspect.signature(getattr(cls, method)).parameters.values()]
            for cls in (getattr(ff, name), getattr(pyg, name))
        )
        assert [parameter for parameter in ours if parameter[0] != "backend"] == theirs
    ours, theirs = twins(name)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    theirs.load_state_dict(ours.state_dict())
    ours.load_state_dict(theirs.state_dict())
    assert repr(ours) == repr(theirs) and ours.which_path(features()).fused


@pytest.mark.parametrize(
    ("name", "width", "options"),
    [("GCNConv", -1, {}), ("GATConv", (-1, -1), {"residual": True, "edge_dim": -1})],
)
def test_lazy_sizes_draw_the_same_weights(name, width, options):
    (x, _, edge_index), outs = small_case(), []
    per_edge = weights_for(edge_index)
    for layer in twins(name, width, 3, **options):
        torch.manual_seed(2)
        outs.append(layer(x, edge_index, per_edge))
    assert_matches(*outs)


@both_paths
@each_layer
def test_a_graph_is_its_edge_index(path, name):
    ours, theirs = twins(name, **({"edge_dim": 1} if name == "GATConv" else {}))
    x, edge_index = features(), remove_self_loops(small_case()[2])[0]
    values = weights_for(edge_index, False)
    arguments = (ff.Graph(edge_index, NODES, values), values if name == "GATConv" else None)
    assert_all_match(results(path(ours), x, *arguments), results(theirs, x, edge_index, values))


@both_paths
@pytest.mark.parametrize("targets", [4, 12])
def test_rectangular_graphs(path, targets):
    edge_index, x = coalesce(random_edges(NODES, 30, targets=targets)[0]), features()
    size, graph = (NODES, targets), ff.Graph.bipartite(edge_index, NODES, targets, normalize=False)
    forms = (
        EdgeIndex(edge_index, sparse_size=size),
        as_matrix(edge_index, torch.ones(edge_index.shape[1]), size[::-1]),
    )
    for name, given_x, options in ("GCNConv", x, {"normalize": False}), ("GATConv", (x, None), {}):
        ours, theirs = twins(name, add_self_loops=False, **options)
        for form in (graph, *forms):
            assert_all_match(results(path(ours), given_x, form), results(theirs, given_x, forms[0]))
    ours, theirs = twins("GATConv", add_self_loops=False)
    reverse, pair = (
        twins("GATConv", add_self_loops=False, flow="target_to_source")[0],
        (x, features(targets, WIDTH)),
    )
    assert_all_match(results(path(reverse), pair, edge_index.flip(0)), results(theirs, pair, edge_index))


def test_a_graph_with_few_targets_takes_their_features_from_the_sources():
    (ours, theirs), x = twins("GATConv", residual=True), features()
    edge_index = random_edges(NODES, 30, targets=4)[0]
    graph = ff.Graph(edge_index, NODES, normalize=False, num_targets=4)
    assert_matches(ours(x, graph), theirs((x, x[:4]), edge_index))


@both_paths
@pytest.mark.parametrize("name", ["GCNConv", "APPNP"])
@pytest.mark.parametrize("layout", [*LAYOUTS.values(), torch.sparse_csc])
def test_a_matrix_passes_gradients_to_its_values_and_takes_nodes_anywhere(path, name, layout):
    edge_index, x = coalesce(remove_self_loops(small_case()[2])[0]), features(NODES, 2, WIDTH)
    ours, theirs, values = path(twins(name, node_dim=0)[0]), twins(name)[1], weights_for(edge_index)
    out = ours(x, as_matrix(edge_index, values, (NODES, NODES), layout))
    expected = theirs(x.transpose(0, 1), edge_index, values).transpose(0, 1)
    assert_all_match(*((y, *torch.autograd.grad(y.sin().sum(), (x, values))) for y in (out, expected)))


@pytest.mark.skipif(not WITH_TORCH_SPARSE, reason="needs torch-sparse")
@both_paths
@each_layer
def test_sparse_tensor(path, name):
    (ours, theirs), (x, _, edge_index) = twins(name), small_case()
    matrix = SparseTensor.from_edge_index(edge_index, weights_for(edge_index, False), (NODES, NODES))
    assert_like_pyg((path(ours), theirs), x, matrix)


def test_sparse_features_a_trained_alpha_and_no_steps():
    x, _, edge_index = small_case()
    assert_like_pyg(twins("GCNConv"), x.detach().to_sparse(), edge_index)
    assert_like_pyg(twins("APPNP", 2, torch.nn.Parameter(torch.tensor(0.3))), x, edge_index)
    assert ff.APPNP(0, 0.1)(x, edge_index) is x


def test_only_the_last_of_repeated_loops_counts_and_a_degree_of_zero_has_a_gradient():
    edge_index = torch.tensor([[0, 0, 1, 2], [0, 0, 0, 1]])
    x, weights = features(3, WIDTH), weights_for(edge_index)
    for self_loops in (True, False):
        conv = twins("GCNConv", add_self_loops=self_loops)[0]
        assert torch.autograd.gradcheck(lambda w, conv=conv: conv(x, edge_index, w), weights)


@both_paths
def test_appnp_draws_a_new_mask_in_each_step(path):
    loops, x = torch.arange(20_000).expand(2, -1), torch.ones(20_000, 1, requires_grad=True)
    conv = path(ff.APPNP(3, 0.0, dropout=0.5))
    out = conv(x, loops)
    assert out.unique().tolist() == [0, 2 * 2 * 2]
    assert (out > 0).float().mean() == pytest.approx(1 / 8, abs=0.01)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out) and torch.equal(conv.eval()(x, loops), x)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("form", [torch.clone, lambda edges: ff.Graph(edges, NODES)], ids=["index", "Graph"])
@both_paths
def test_a_mean_over_integer_attributes_is_not_rounded(path, form, dtype):
    (ours, theirs), (x, _, edge_index) = (
        twins("GATConv", edge_dim=3, dtype=torch.float32),
        small_case(torch.float32),
    )
    edge_index = remove_self_loops(edge_index)[0]
    bonds = torch.randint(4, (edge_index.shape[1], 3), dtype=dtype)
    assert_all_match(results(path(ours), x, form(edge_index), bonds), results(theirs, x, edge_index, bonds))


@both_paths
@pytest.mark.parametrize("name", ["GCNConv", "GATConv"])
def test_a_sampled_graph_is_told_what_its_sampler_lacks(path, name):
    conv, (x, _, edge_index) = path(twins(name)[0]), small_case()
    wrong, right = (
        ff.NeighborSampler(edge_index, NODES, self_loops=loops).sample(torch.arange(3), [2])
        for loops in (False, True)
    )
    with pytest.raises(ValueError, match=r"\(\.\.\., self_loops=True\).*NeighborSampler") as caught:
        conv(x[wrong.nodes], wrong.graphs[0])
    assert "normalize" not in str(caught.value) and len(conv(x[right.nodes], right.graphs[0])) == 3


def test_attention_dropout():
    layers, (x, _, edge_index), found = twins("GATConv", dropout=0.4), small_case(), []
    for layer in layers:
        torch.manual_seed(3)
        found.append(results(layer, x, edge_index, return_attention_weights=True))
    assert_all_match(*found)
    conv, (edge_index, nodes) = ff.GATConv(1, 1, heads=2, dropout=0.4, bias=False), random_edges(5000, 5000)
    shares = conv(torch.ones(nodes, 1), edge_index) / conv.eval()(torch.ones(nodes, 1), edge_index)
    assert shares.mean().item() == pytest.approx(1, abs=0.03) and shares.std() > 0.3


@pytest.mark.parametrize("name", ["GCNConv", "GATConv"])
@pytest.mark.parametrize("bias", [False, True])
def test_the_output_may_be_edited_in_place(name, bias):
    layers, (x, _, edge_index) = twins(name, bias=bias), small_case()
    for layer in layers:
        layer.register_forward_hook(lambda _, inputs, out: out.mul_(2).relu_())
    assert_like_pyg(layers, x, edge_index)


@both_paths
@each_layer
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, None], ids=["bfloat16", "float16", "autocast"]
)
def test_sixteen_bits(path, name, dtype, device):
    options = {"edge_dim": 1, "bias": False} if name == "GATConv" else {}
    ours, theirs = twins(name, dtype=dtype or torch.float32, device=device, **options)
    x, _, edge_index = small_case(dtype or torch.float32, device)
    values = weights_for(edge_index, False, x.dtype)
    with torch.autocast(device, torch.bfloat16, enabled=dtype is None):
        found, their_dtype = results(path(ours), x, edge_index, values), theirs(x, edge_index, values).dtype
    expected = results(theirs.double(), x.double(), edge_index, values.double())
    assert found[0].dtype == their_dtype
    assert_all_match(found[:2], expected[:2], dtype or torch.bfloat16)


def test_cached_keeps_the_first_weights_and_warns_of_others():
    (ours, theirs), (x, _, edge_index) = twins("GCNConv", cached=True, improved=True), small_case()
    first, second = (weights_for(edge_index, False) for _ in range(2))
    expected = theirs(x, edge_index, first)
    for layer in (ours, ff.accelerate(theirs)):
        assert_matches(layer(x, edge_index, first), expected)
        assert_matches(layer(x, edge_index, first), expected)
        with pytest.warns(UserWarning, match="another graph") as caught:
            assert_matches(layer(x, edge_index, second), expected)
        assert caught[0].filename == __file__


@both_paths
@pytest.mark.parametrize("name", ["GCNConv", "APPNP", "FAConv"])
@pytest.mark.parametrize("form", ["source_to_target", "target_to_source", *LAYOUTS])
def test_a_cached_graph_reads_as_pygs_pair(path, name, form):
    (x, x_0, graph), options = small_case(), {} if form in LAYOUTS else {"flow": form}
    ours, theirs = twins(name, *ARGUMENTS.get(name, [WIDTH]), cached=True, **options)
    if form in LAYOUTS:
        graph = as_matrix(graph, weights_for(graph, False), (NODES, NODES), LAYOUTS[form])
    for layer in (path(ours), theirs):
        layer(*((x, x_0) if name == "FAConv" else (x,)), graph)
    (edges, weights), expected = ours._cached_edge_index, theirs._cached_edge_index
    assert len(ours._cached_edge_index) == 2 and (weights is None) == (expected[1] is None)
    assert_all_match([ours._cached_edge_index[0], edges], [expected[0]] * 2)
    if weights is not None:
        assert_matches(ours._cached_edge_index[-1], expected[1])


@pytest.mark.parametrize("name", [*ARGUMENTS, "FAConv"])
def test_each_edit_between_calls_is_followed(name):
    """Calls of one signature share a plan, which must hold nothing that an edit could leave behind."""
    layers, (x, _, edge_index) = twins(name, *ARGUMENTS.get(name, [WIDTH])), small_case()
    edits = [
        lambda layer: None,
        lambda layer: [parameter.data.mul_(-2) for parameter in layer.parameters()],
        lambda layer: setattr(layer, "add_self_loops", False),
        lambda layer: vars(layer).update(eps=0.7, alpha=0.6, negative_slope=0.5, K=2),
        lambda layer: edge_index.numpy().__setitem__((0, slice(9)), 3),
        lambda layer: setattr(edge_index, "data", edge_index[:, :20].clone()),
        lambda layer: setattr(x, "data", x.detach().t().contiguous().t()),
        lambda layer: (layer.float(), setattr(x, "data", x.detach().float())),
    ]
    for edit in edits:
        for layer in layers:
            edit(layer)
        assert_like_pyg(layers, *[x] * (2 if name == "FAConv" else 1), edge_index)


def test_weights_that_are_edited_are_read_anew():
    layers, (x, _, edge_index) = twins("GCNConv"), small_case()
    weights = weights_for(edge_index, False)
    for position in range(2):
        assert_like_pyg(layers, x, edge_index, weights)
        weights.numpy()[position::2] = 3


X, EDGES = torch.ones(3, WIDTH), torch.tensor([[0, 1], [1, 2]])


@both_paths
@pytest.mark.parametrize(
    ("name", "options", "arguments", "error", "message"),
    [
        *((name, {}, (X, EDGES + 7 * EDGES.eq(1)), IndexError, "holds 8") for name in ARGUMENTS),
        *((name, {}, (X.long(), EDGES), TypeError, "^x ") for name in ARGUMENTS),
        ("GCNConv", {}, (X[:, :2], EDGES), ValueError, "x must have the layer's 4 channels"),
        ("GCNConv", {}, ((X, X), EDGES), ValueError, "bipartite"),
        ("GCNConv", {}, (X, EDGES, torch.ones(3)), ValueError, "edge_weight must have shape"),
        ("GCNConv", {}, (X, EDGES, -3 * torch.ones(2)), ValueError, "edge_weight must not be neg.* node 1"),
        ("GCNConv", {}, (X, ff.Graph(EDGES, 3), torch.ones(5)), ValueError, "edge_weight cannot"),
        ("GCNConv", {"improved": True}, (X, ff.Graph(EDGES, 3, torch.ones(2))), ValueError, "improved"),
        ("APPNP", {}, (X, ff.Graph(EDGES.flip(0), 3, num_targets=2)), ValueError, "2 targets"),
        ("GATConv", {}, (X[None], EDGES), ValueError, "no batch dimension"),
        ("GATConv", {}, (X, EDGES, None, (3, 4)), ValueError, "size gives 4 targets"),
        ("GATConv", {}, ((X[:2], X), torch.tensor([[2], [2]])), IndexError, "holds 2"),
        ("GATConv", {"edge_dim": 2}, (X, EDGES, X), ValueError, "edge_attr must have 2 rows"),
        ("GATConv", {"edge_dim": 2}, (X, EDGES, X[:2]), ValueError, "edge_attr must have the layer's 2"),
        ("GATConv", {"edge_dim": 4, "fill_value": "median"}, (X, EDGES, X[:2]), ValueError, "fill_value"),
        ("GATConv", {"edge_dim": 4, "fill_value": X[:2]}, (X, EDGES, X[:2]), ValueError, "fill_value"),
    ],
)
def test_errors_name_the_argument(path, name, options, arguments, error, message):
    with pytest.raises(error, match=message):
        path(twins(name, dtype=torch.float32, **options)[0])(*arguments)


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [("GCNConv", (256, 256), {}), ("APPNP", (2, 0.1, 0.5), {}), ("GATConv", (256, 128, 2), {"edge_dim": 1})],
)
def test_memory_does_not_grow_with_edges_times_width(name, arguments, options, device):
    conv, (edge_index, nodes) = (
        getattr(ff, name)(*arguments, **options).to(device),
        random_edges(100, 100_000),
    )
    x, edge_index = features(nodes, 256, dtype=torch.float32, device=device), edge_index.to(device)
    values = weights_for(edge_index, dtype=torch.float32)
    peak = peak_bytes(lambda: conv(x, edge_index, values).sum().backward(), device)
    assert peak < values.nbytes * 256 / 4
