"""FAConv under torch.compile and torch.export, given a raw edge_index."""

import gc
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex

import fastfagcn as ff
from tests.fa_conv_cases import (
    NODES,
    WIDTH,
    Parent,
    assert_all_match,
    assert_like_pyg,
    features,
    gradients,
    results,
    small_case,
    training_step,
    twin_stacks,
    twins,
)
from tests.graphs import random_edges
from tests.tolerance import assert_matches


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(module, **options):
    return torch.compile(module, **{"backend": "aot_eager", "fullgraph": True} | options)


def graph_of_size(nodes, device="cpu"):
    return features(nodes, WIDTH, device=device), random_edges(nodes, 3 * nodes + 1)[0].to(device)


@pytest.mark.parametrize(("dynamic", "compilations"), [(None, 2), (True, 1)])
def test_twenty_graphs_do_not_recompile_and_nothing_breaks_the_graph(device, dynamic, compilations):
    ours, theirs = (model.to(device) for model in twin_stacks())
    counter = CompileCounterWithBackend("aot_eager")
    model = compiled(ours, backend=counter, dynamic=dynamic, fullgraph=False)
    for call in range(20):
        case = graph_of_size(11 + call, device)
        with torch.compiler.set_stance("default" if call < compilations else "fail_on_recompile"):
            assert_all_match(training_step(model, *case), training_step(theirs, *case))
    nodes = counter.graphs[-1].graph.nodes  # both layers are fused, in one piece
    assert sum("fa_aggregate_by_handle" in str(node.target) for node in nodes) == 2


def test_inductor_keeps_each_pending_graph_apart(device):
    ours, theirs = twins(device=device)

    def two_layers(x, edge_index, conv=ours):
        return conv(conv(x, x, edge_index), x, edge_index.flip(0))

    model = compiled(two_layers, backend="inductor")
    cases = [(features(device=device), random_edges(NODES, 30, seed)[0].to(device)) for seed in range(3)]
    outs, expected = [model(*case) for case in cases], [two_layers(*case, theirs) for case in cases]
    for _, edge_index in cases:
        edge_index.zero_()
    ff.graph_cache.clear()
    gc.collect()
    for out, wanted, (x, _) in zip(outs, expected, cases, strict=True):
        assert_all_match(
            (out, *gradients([out], (x, *ours.parameters()))),
            (wanted, *gradients([wanted], (x, *theirs.parameters()))),
        )


def test_an_edit_through_numpy_is_seen_by_the_next_call_but_not_by_backward():
    (ours, theirs), (x, x_0, edge_index) = twins(), small_case()
    conv, expected = compiled(ours), results(theirs, x, x_0, edge_index)
    out = conv(x, x_0, edge_index)
    edge_index.numpy()[0] = 1
    assert_like_pyg((conv, theirs), x, x_0, edge_index)
    assert_all_match(gradients([out], (x, x_0)), expected[1:3])
    edge_index[:, 0] = 99
    with pytest.raises(IndexError, match="holds 99"):
        conv(x, x_0, edge_index)


@pytest.mark.parametrize(
    ("options", "fullgraph", "dynamic"),
    [
        ({}, True, True),
        ({"flow": "target_to_source", "eps": 0.0}, False, False),
        ({"normalize": False}, True, False),
        ({"aggr": "mean"}, True, False),
    ],
)
def test_options_and_returned_attention(options, fullgraph, dynamic):
    ours, theirs = twins(**options)
    weights = features(30) if "normalize" in options else None
    conv = compiled(ours, fullgraph=fullgraph, dynamic=dynamic)
    for _ in range(2):
        assert_like_pyg((conv, theirs), *small_case(), weights, attention=True)


@pytest.mark.parametrize("form", [lambda e: ff.Graph(e, NODES), lambda e: EdgeIndex(e.int())])
def test_other_forms_with_a_batch_and_a_trained_eps(form):
    conv, edge_index = twins()[0], form(small_case()[2])
    conv.eps = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
    x, x_0 = features(2, NODES, WIDTH), features(WIDTH)
    assert_all_match(results(compiled(conv), x, x_0, edge_index), results(conv, x, x_0, edge_index))


@pytest.mark.filterwarnings("ignore:a layer with cached")
@pytest.mark.parametrize("eager_first", [False, True])
def test_cached_keeps_the_first_graph(eager_first):
    (ours, theirs), (x, x_0, edge_index) = twins(cached=True), small_case()
    conv = compiled(ours)
    for layer in (ours if eager_first else conv, conv, ours, conv):
        assert_like_pyg((layer, theirs), x, x_0, edge_index)
        edge_index.random_(NODES)


def test_dropout_autocast_and_checkpointing(device):
    conv = twins(dtype=torch.float32, device=device, eps=0.0, dropout=0.5, normalize=False)[0]
    x, grad, edge_index = small_case(torch.float32, device)
    weights, masks = features(30, dtype=torch.float32, device=device), []

    @compiled
    def step(weights):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(conv, x, None, edge_index, weights, use_reentrant=False)

    for _ in range(2):
        out = step(weights)
        (slopes,) = torch.autograd.grad(out, weights, grad)
        # The output is linear in the weights, so this holds only if both passes drop the same edges.
        assert_matches(slopes @ weights, (out * grad).sum(), floor=10.0)
        masks.append(slopes == 0)
    assert masks[0].any() and not torch.equal(*masks)


@pytest.mark.parametrize("strict", [True, False])
def test_export_with_dynamic_sizes_survives_saving(strict):
    ours, theirs = twin_stacks()
    for conv in ours.convs:
        conv.cached = True  # an export must not fill the cache
    shapes = ({0: Dim("nodes")}, {1: Dim("edges")})
    program, file = (
        torch.export.export(ours, graph_of_size(11), dynamic_shapes=shapes, strict=strict),
        io.BytesIO(),
    )
    torch.export.save(program, file)
    file.seek(0)
    model = torch.export.load(file).module()
    for nodes in (5, 40):
        x, edge_index = graph_of_size(nodes)
        out, expected = model(x, edge_index), theirs(x, edge_index)
        assert_all_match((out, *gradients([out], x)), (expected, *gradients([expected], x)))
    assert ours.convs[0]._cached_edge_index is None


def test_export_with_returned_attention():
    (ours, theirs), flag = twins(), {"return_attention_weights": True}
    nodes = Dim("nodes")
    shapes = ({0: nodes}, {0: nodes}, {1: Dim("edges")}, None)
    model = torch.export.export(ours, small_case(), flag, dynamic_shapes=shapes).module()
    x, edge_index = graph_of_size(20)
    torch.testing.assert_close(model(x, -x, edge_index, **flag), theirs(x, -x, edge_index, **flag))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_an_onnx_model_serves_other_graphs():
    ours, theirs = (Parent(conv).eval() for conv in twins(dtype=torch.float32, cached=True))
    x, _, edge_index = small_case(torch.float32)
    shapes = ({0: Dim.DYNAMIC}, {1: Dim.DYNAMIC})
    program = torch.onnx.export(
        ours, (x.detach(), edge_index), dynamic_shapes=shapes, dynamo=True, verbose=False
    )
    x, edge_index = graph_of_size(20)
    (out,) = program(x.detach().float(), edge_index)
    assert_matches(out, theirs(x.float(), edge_index))
    assert ours.conv.which_path(x).fused and ours.conv._cached_edge_index is None


def test_a_hook_added_to_a_scorer_before_compiling_is_called():
    layers = twins()
    for conv in layers:
        conv.att_r.register_forward_hook(lambda _, inputs, output: -output)
    assert_like_pyg((compiled(layers[0]), layers[1]), *small_case())


def test_a_handle_copied_by_a_saved_tensor_hook_is_never_mistaken():
    conv, (x, x_0, edge_index) = compiled(twins()[0]), small_case()
    expected = gradients([conv(x, x_0, edge_index)], x)[0]
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
        first, second = conv(x, x_0, edge_index), conv(x, x_0, edge_index)
    assert_matches(gradients([first], x)[0], expected)
    ff.graph_cache.clear()
    with pytest.raises(RuntimeError, match="has been freed"):
        gradients([second], x)
