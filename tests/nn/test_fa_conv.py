"""What PyG's FAConv does with an edge_index, ours does too."""

import copy
import inspect
import pickle
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.nn import FAConv as PyGFAConv

import fastfagcn as ff
from tests.fa_conv_cases import (
    NODES,
    WIDTH,
    assert_all_match,
    assert_like_pyg,
    both_paths,
    features,
    gradients,
    results,
    small_case,
    twins,
    unfuse,
)
from tests.graphs import AWKWARD, edge_lists, star
from tests.tolerance import assert_matches

FLOWS = ["source_to_target", "target_to_source"]


@settings(max_examples=200)
@given(
    graph=edge_lists(),
    width=st.sampled_from([1, 3, 8, 17, 40]),
    options=st.fixed_dictionaries(
        {
            "eps": st.sampled_from([0.0, 0.1, -1.5]),
            "cached": st.booleans(),
            "add_self_loops": st.booleans(),
            "normalize": st.booleans(),
            "flow": st.sampled_from(FLOWS),
            "aggr": st.sampled_from(["add", "add", "sum", "mean"]),
            "node_dim": st.sampled_from([-2, 0]),
        }
    ),
    dtype=st.sampled_from([torch.float64, torch.float64, torch.float32, torch.float16, torch.bfloat16]),
    index_form=st.sampled_from([torch.clone, torch.Tensor.int, lambda index: index.t().contiguous().t()]),
    attention=st.sampled_from([None, True]),
)
def test_agrees_with_pyg_in_float64(graph, width, options, dtype, index_form, attention):
    edge_index, nodes = graph
    ours, theirs = twins(width, dtype, **options)
    x, x_0 = features(nodes, width, dtype=dtype), features(nodes, width, dtype=dtype)
    weights = None if options["normalize"] else features(edge_index.shape[1], dtype=dtype)
    wide = [None if t is None else t.detach().double().requires_grad_() for t in (x, x_0, weights)]
    expected = results(theirs.double(), wide[0], wide[1], edge_index, wide[2], attention)
    for _ in range(2):  # the second call finds the graph prepared
        actual = results(ours, x, x_0, index_form(edge_index), weights, attention)
        if attention:
            assert torch.equal(actual[0].long(), expected[0])
        # A rounded output changes this loss's gradient, so narrower gradients are left to the accuracy tests.
        compared = slice(bool(attention), None if dtype is torch.float64 else 3 if attention else 1)
        assert all(t.dtype == dtype for t in actual[compared])
        assert_all_match(actual[compared], expected[compared])


@both_paths
@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("loops", [True, False])
def test_awkward_graphs(device, name, loops, path):
    edge_index, nodes = AWKWARD[name]
    ours, theirs = twins(device=device, add_self_loops=loops)
    x, x_0 = (features(nodes, WIDTH, device=device) for _ in range(2))
    assert_like_pyg((path(ours), theirs), x, x_0, edge_index.to(device), attention=True)


@both_paths
@pytest.mark.parametrize("options", [{}, {"cached": True}, {"flow": FLOWS[1]}, {"add_self_loops": False}])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_narrow_index_types(path, options, dtype):
    (ours, theirs), edge_index = twins(**options), small_case()[2]
    x = features(300, WIDTH)  # more nodes than 8 bits can number
    expected = results(theirs, x, x, edge_index)
    for _ in range(2):
        assert_all_match(results(path(ours), x, x, edge_index.to(dtype)), expected)


def python_calls():
    """Each function of ours that a training call on a cached graph enters, with its callers among ours."""
    conv, case, calls = twins(dtype=torch.float32)[0], small_case(torch.float32), []
    package = str(Path(ff.__file__).parent)

    def record(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            stack = [caller.f_code for caller, _ in traceback.walk_stack(frame)]
            callers = {code.co_name for code in stack if code.co_filename.startswith(package)}
            calls.append((frame.f_code.co_qualname, callers))

    conv(*case)
    previous = sys.getprofile()
    sys.setprofile(record)
    try:
        conv(*case)
    finally:
        sys.setprofile(previous)
    return calls


def test_the_layer_adds_few_python_calls_to_the_cache_and_the_op():
    own = [name for name, callers in python_calls() if not callers & {"find_edge_index", "make_call", "run"}]
    assert "FAConv.forward" in own and len(own) <= 18, own


def test_a_forward_pass_makes_at_most_40_python_calls():
    names = [name for name, _ in python_calls()]
    assert len(names) <= 40, names


def test_signatures_and_repr():
    for method in ("__init__", "forward"):
        ours, theirs = (
            [(p.name, p.default) for p in inspect.signature(getattr(cls, method)).parameters.values()]
            for cls in (ff.FAConv, PyGFAConv)
        )
        assert [parameter for parameter in ours if parameter[0] != "backend"] == theirs
    assert repr(ff.FAConv(16, eps=1.0)) == "FAConv(16, eps=1.0)"
    with pytest.raises(TypeError, match="heads"):
        ff.FAConv(16, heads=2)


def test_options_changed_later_affect_the_next_call():
    layers, case = twins(), small_case()
    for name, value in [("eps", 0.1), ("eps", 2.0), ("add_self_loops", False), ("flow", FLOWS[1])]:
        for layer in layers:
            setattr(layer, name, value)
        assert_like_pyg(layers, *case)


def test_a_seed_gives_the_same_weights_and_leaves_the_same_state():
    drawn = []
    for layer_class in (ff.FAConv, PyGFAConv):
        torch.manual_seed(5)
        drawn.append([*layer_class(16).parameters(), torch.rand(3)])
    assert all(map(torch.equal, *drawn))


def test_checkpoints_load_both_ways():
    ours, theirs, case = ff.FAConv(WIDTH, cached=True).double(), PyGFAConv(WIDTH).double(), small_case()
    ours(*case)
    shapes = {name: tuple(value.shape) for name, value in ours.state_dict().items()}
    assert shapes == {"att_l.weight": (1, WIDTH), "att_r.weight": (1, WIDTH)}
    for source, target in ((ours, theirs), (theirs, ours)):
        torch.nn.init.normal_(source.att_l.weight)
        target.load_state_dict(source.state_dict())
        assert_like_pyg((ours, theirs), *case)


@pytest.mark.parametrize("channels", [-1, 0])
@pytest.mark.parametrize(
    "duplicate", [lambda conv: conv, copy.deepcopy, lambda conv: pickle.loads(pickle.dumps(conv))]
)
def test_lazy_channels(channels, duplicate):
    case, outs = small_case(torch.float32), []
    for layer_class in (PyGFAConv, ff.FAConv):
        conv = duplicate(layer_class(channels))
        optimizer = torch.optim.SGD(conv.parameters(), lr=0.1)
        torch.manual_seed(2)
        conv(*case).sum().backward()
        optimizer.step()
        outs.append(conv(*case))
        assert conv.channels == channels and repr(conv) == f"FAConv({channels}, eps=0.1)"
    assert_matches(*outs)
    unused = ff.FAConv(channels)
    assert unused.which_path(case[0]).fused
    unused.load_state_dict(conv.state_dict())
    assert torch.equal(unused(*case), outs[1])


@both_paths
def test_eps_zero_never_reads_x_0(path):
    x, _, edge_index = small_case()
    ours, theirs = twins(eps=0.0)
    for x_0 in (None, torch.full((2, 3), torch.nan)):
        assert_like_pyg((path(ours), theirs), x, x_0, edge_index)


@both_paths
@pytest.mark.parametrize("shape", [(), (1,)])
def test_eps_as_a_parameter(path, shape):
    layers = twins()
    for layer in layers:
        layer.eps = torch.nn.Parameter(torch.full(shape, 0.3, dtype=torch.float64))
    assert "eps" in path(layers[0]).state_dict()
    assert_like_pyg(layers, *small_case())


@both_paths
@pytest.mark.parametrize(
    "weights",
    [
        torch.arange(30) - 9,
        torch.arange(30) % 2 == 0,
        features(1),
        torch.tensor(2.0).double().requires_grad_(),
    ],
    ids=["integer", "bool", "single", "scalar"],
)
def test_unusual_edge_weights(path, weights):
    ours, theirs = twins(normalize=False, cached=True)
    assert_like_pyg((path(ours), theirs), *small_case(), weights, attention=True)
    assert ours._cached_edge_index is None


@both_paths
def test_dropout(path):
    (edge_index, nodes), keep = star(4000), 0.75
    conv = path(ff.FAConv(1, eps=0.0, dropout=1 - keep, add_self_loops=False))
    x = torch.ones(nodes, 1)
    whole, (_, alpha) = conv.eval()(x, None, edge_index, return_attention_weights=True)
    out, (_, training_alpha) = conv.train()(x, None, edge_index, return_attention_weights=True)
    kept = out[1:] != 0
    assert abs(kept.float().mean() - keep) < 0.03 and torch.equal(alpha, training_alpha)
    assert_matches(out[1:][kept], whole[1:][kept] / keep)
    conv.dropout, conv.eps, conv.add_self_loops = 1.0, 0.5, True
    assert torch.equal(conv(x, x, edge_index), 0.5 * x)


def test_the_unfused_path_draws_the_mask_that_pyg_draws():
    (ours, theirs), case, outs = twins(dropout=0.5), small_case(), []
    for conv in (unfuse(ours), theirs):
        torch.manual_seed(3)
        outs.append(conv(*case))
    assert_matches(*outs)


@both_paths
def test_true_and_false_both_return_attention_and_nothing_else_does(path):
    conv, case = path(twins()[0]), small_case()
    for flag, returns_tuple in [(True, True), (False, True), (None, False), (1, False)]:
        assert isinstance(conv(*case, return_attention_weights=flag), tuple) == returns_tuple
        assert conv._alpha is None
    conv.normalize = False
    assert conv(*case, torch.ones(30), True)[1][0] is case[2]


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("loops", [True, False])
@pytest.mark.parametrize("order", [None, "row", "col"])
def test_edge_index_objects(device, flow, loops, order):
    x, x_0, edges = small_case(device=device)
    edge_index = EdgeIndex(edges, sparse_size=(NODES, NODES))
    edge_index = edge_index.sort_by(order)[0] if order else edge_index
    layers = twins(device=device, flow=flow, add_self_loops=loops)
    assert_like_pyg(layers, x, x_0, edge_index, attention=True)
    returned = layers[0](x, x_0, edge_index, return_attention_weights=True)[1][0]
    assert isinstance(returned, EdgeIndex) and returned.sparse_size() == (NODES, NODES)


@both_paths
def test_an_edit_through_numpy_is_seen_by_the_next_call(path):
    (ours, theirs), case = twins(), small_case()
    before = path(ours)(*case)
    case[2].numpy()[0, 17] = (case[2][0, 17] + 1) % NODES
    assert not torch.equal(ours(*case), before)
    assert_like_pyg((ours, theirs), *case)


@pytest.mark.parametrize("loops", [True, False])
def test_an_edit_between_forward_and_backward_is_harmless(loops):
    conv, (x, x_0, edge_index) = twins(add_self_loops=loops)[0], small_case()
    expected = gradients([conv(x, x_0, edge_index)], x)
    out = conv(x, x_0, edge_index)
    edge_index.zero_()
    assert_all_match(gradients([out], x), expected)


@both_paths
@pytest.mark.parametrize("node_dim", [-2, 1])
def test_strided_features_and_a_batch_of_one(path, node_dim):
    ours, theirs = twins(node_dim=node_dim)
    x = features(1, WIDTH, NODES).transpose(1, 2)
    assert_like_pyg((path(ours), theirs), x, features(), small_case()[2], attention=True)


@both_paths
@pytest.mark.parametrize(
    ("x_dtype", "x_0_dtype", "weight_dtype"),
    [
        (torch.float32, torch.float64, torch.float32),
        (torch.float32, torch.float32, torch.float64),
        (torch.bfloat16, torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float16, torch.bfloat16),
        (torch.float64, torch.float32, torch.float16),
        (torch.float32, torch.int64, torch.int64),
    ],
)
def test_a_wider_x_0_or_edge_weight_widens_the_output(path, x_dtype, x_0_dtype, weight_dtype):
    x, x_0, edge_index = small_case(x_dtype)
    arguments = (x, x_0.to(x_0_dtype), edge_index, torch.randn(30).to(weight_dtype), True)
    ours, theirs = twins(dtype=x_dtype, normalize=False)
    (out, (_, alpha)), (expected, (_, expected_alpha)) = path(ours)(*arguments), theirs(*arguments)
    assert (out.dtype, alpha.dtype) == (expected.dtype, expected_alpha.dtype)
    assert_matches(out, expected, min(x_dtype, torch.float32, key=lambda dtype: dtype.itemsize))


def test_the_output_may_be_changed_in_place():
    case = small_case()
    assert_all_match(*(gradients([conv(*case).relu_()], case[:2]) for conv in twins()))


@both_paths
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(device, path, dtype):
    ours, theirs = twins(dtype=torch.float32, device=device)
    case = small_case(dtype, device)
    with torch.autocast(device, torch.bfloat16):
        out, (_, alpha) = path(ours)(*case, return_attention_weights=True)
    assert (out.dtype, alpha.dtype) == (dtype, torch.bfloat16)
    assert all(gradient.dtype == torch.float32 for gradient in gradients([out], list(ours.parameters())))
    assert_matches(out, theirs(case[0].float(), case[1].float(), case[2]), torch.bfloat16)


def relative_errors(conv, x, edge_index, dtype):
    """Of the output and every gradient, against PyG in float64 on the same rounded inputs."""
    exact = PyGFAConv(x.shape[1]).to(x.device)
    exact.load_state_dict(conv.to(x.device, dtype).state_dict())
    x, grad, runs = x.to(dtype), torch.rand_like(x).to(dtype) / 64, []
    for layer, precision in ((conv, dtype), (exact.double(), torch.float64)):
        given = x.detach().to(precision).requires_grad_()
        out = layer(given, given, edge_index)
        runs.append((out, *torch.autograd.grad(out, (given, *layer.parameters()), grad.to(precision))))
    return [((got - wanted).norm() / wanted.norm()).item() for got, wanted in zip(*runs, strict=True)], runs


@both_paths
@pytest.mark.parametrize(
    ("dtype", "limit"), [(torch.float32, 5e-6), (torch.bfloat16, 1e-2), (torch.float16, 1e-2)]
)
def test_accuracy_on_a_hub_of_degree_100_000(device, path, dtype, limit):
    edge_index, nodes = star(100_000)
    conv = path(ff.FAConv(4))
    if dtype is torch.float32 and path is unfuse:
        limit = 1e-4  # torch's own scatter adds the messages one by one
    errors, runs = relative_errors(conv, torch.rand(nodes, 4, device=device), edge_index.to(device), dtype)
    hub, exact_hub = runs[0][0][0], runs[1][0][0]
    assert max(*errors, (hub - exact_hub).norm() / exact_hub.norm()) < limit


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_accuracy_on_tolokers(device, data_dir, dtype):
    with np.load(data_dir / "tolokers.npz") as data:
        x, edge_index = (torch.as_tensor(data[name], device=device) for name in ("x", "edge_index"))
    assert max(relative_errors(ff.FAConv(x.shape[1]), x, edge_index.long(), dtype)[0]) < 1e-2


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_inf_spread_as_in_pyg_even_over_a_zero_weight(device, value):
    x, x_0, edge_index = small_case(device=device)
    x = (
        x.detach()
        .index_put((edge_index[0, 0], edge_index.new_tensor(1)), x.new_tensor(value))
        .requires_grad_()
    )
    weights = (torch.arange(30, device=device) % 2).double()
    ours, theirs = (
        results(conv, x, x_0, edge_index, weights) for conv in twins(device=device, normalize=False)
    )
    torch.testing.assert_close(ours[0], theirs[0], equal_nan=True)
    assert not ours[0].isfinite().all() and ours[0].isfinite().any()
    assert ours[-1].isnan().any() and theirs[-1].isnan().any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(device, reentrant):
    conv, case, runs = twins(device=device, dropout=0.5)[0], small_case(device=device), []
    for call in (conv, lambda *arguments: checkpoint(conv, *arguments, use_reentrant=reentrant)):
        torch.manual_seed(3)
        case[0].grad = conv.att_l.weight.grad = None
        call(*case).sin().sum().backward()
        runs.append((case[0].grad, conv.att_l.weight.grad))
    assert all(map(torch.equal, *runs))


@both_paths
@pytest.mark.parametrize("cached", [False, True])
def test_a_graph_first_seen_in_inference_mode_can_be_trained_on(device, path, cached):
    ff.graph_cache.clear()
    layers, (x, x_0, edge_index) = twins(device=device, add_self_loops=False), small_case(device=device)
    path(layers[0]).cached = cached
    with torch.inference_mode():
        for _ in range(2):
            assert_matches(*(conv(x, x_0, edge_index.clone()) for conv in layers))
    assert_like_pyg(layers, x, x_0, edge_index, attention=True)


@both_paths
def test_a_graph_with_final_weights_is_not_normalised_again(path):
    (x, x_0, edge_index), conv = small_case(), path(twins()[0])
    graph, expected = ff.Graph(edge_index, NODES), conv(x, x_0, edge_index)
    scale = graph.edge_index[1].bincount().double().rsqrt()
    for final in (graph.with_weights(2 * graph.weights(x.dtype)), graph.with_scales(2 * scale, scale)):
        assert_matches(conv(x, 2 * x_0, final), 2 * expected)


@both_paths
def test_a_graph_gives_the_results_of_its_edge_index(device, path):
    x, x_0, edge_index = small_case(device=device)
    weights = features(30, device=device)
    for options, edge_weight in [
        ({}, None),
        ({"add_self_loops": False}, None),
        ({"normalize": False}, weights),
    ]:
        ours, theirs = twins(device=device, **options)
        graph = ff.Graph(edge_index, NODES, None, not options, edge_weight is None)
        actual = results(path(ours), x, x_0, graph, edge_weight, True)
        assert_all_match(actual, results(theirs, x, x_0, edge_index, edge_weight, True))
