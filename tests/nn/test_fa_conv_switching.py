"""The graph of `cached=True` survives a switch between PyG's layer and ours, in both directions."""

import warnings

import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.typing import WITH_TORCH_SPARSE, SparseTensor
from torch_geometric.utils import to_torch_coo_tensor, to_torch_csr_tensor

import fastfagcn as ff
from tests.fa_conv_cases import NODES, Parent, assert_like_pyg, both_paths, small_case, twins
from tests.graphs import random_edges
from tests.tolerance import assert_matches

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore:Sparse (CS. tensor support|invariant checks)",
    "ignore:torch.jit.script",
)


def as_matrix(convert):
    return lambda index: convert(index, size=(NODES, NODES)).double()


forms = pytest.mark.parametrize(
    ("form", "options"),
    [
        (torch.clone, {}),
        (torch.clone, {"flow": "target_to_source"}),
        (lambda index: index % (NODES - 2), {"add_self_loops": False}),  # the last nodes have no edges
        (EdgeIndex, {}),
        (as_matrix(to_torch_coo_tensor), {}),
        (as_matrix(to_torch_csr_tensor), {}),
        pytest.param(
            lambda index: SparseTensor.from_edge_index(index, sparse_sizes=(NODES, NODES)),
            {},
            marks=pytest.mark.skipif(not WITH_TORCH_SPARSE, reason="needs torch-sparse"),
        ),
    ],
    ids=["index", "reversed", "no loops", "EdgeIndex", "coo", "csr", "SparseTensor"],
)


def two_graphs(form=torch.clone):
    return [form(random_edges(NODES, 30, seed)[0]) for seed in (1, 2)]


@both_paths
@forms
def test_accelerate_keeps_a_cached_graph(path, form, options):
    conv, (x, x_0, _), (first, second) = twins(cached=True, **options)[1], small_case(), two_graphs(form)
    expected = conv(x, x_0, first)
    path(ff.accelerate(conv))
    with pytest.warns(UserWarning, match="another graph"):
        assert_matches(conv(x, x_0, second), expected)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "a layer with cached")
        assert_matches(conv(x, x_0, first), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_graph_that_pyg_cached_in_inference_mode_is_recognised_and_trained_on(dtype):
    conv, case = twins(dtype=dtype, cached=True)[1], small_case(dtype)
    with warnings.catch_warnings(action="error", category=UserWarning), torch.inference_mode():
        expected = conv(*case)
        assert_matches(ff.accelerate(conv)(*case), expected)
    conv(*case).sum().backward()
    assert conv.att_l.weight.grad.any()


@pytest.mark.filterwarnings("ignore:a layer with cached")
def test_a_graph_that_pyg_cached_is_used_by_a_compiled_call():
    torch.compiler.reset()
    layers, (x, x_0, _), (first, second) = [twins(cached=True)[1] for _ in "ab"], small_case(), two_graphs()
    for conv in layers:
        conv(x, x_0, first)
    ff.accelerate(layers[0]).compile(backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert_like_pyg(layers, x, x_0, second)


@pytest.mark.filterwarnings("ignore:a layer with cached")
@forms
def test_the_layer_that_scripting_leaves_keeps_a_cached_graph(form, options):
    conv, (x, x_0, _), (first, second) = twins(cached=True, **options)[0], small_case(), two_graphs(form)
    expected = conv(x, x_0, first)
    twin = conv.__prepare_scriptable__()
    assert not isinstance(twin, ff.FAConv)
    assert_matches(twin(x, x_0, second), expected)
    assert_matches(ff.accelerate(twin)(x, x_0, second), expected)


@pytest.mark.filterwarnings("ignore:a layer with cached")
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_scripting_changes_no_output(flow):
    model, x, (first, second) = Parent(twins(cached=True, flow=flow)[0]), small_case()[0], two_graphs()
    model(x, first)
    expected, state = model.float()(x.float(), second), torch.get_rng_state()
    scripted = torch.jit.script(model)
    assert torch.equal(state, torch.get_rng_state())
    for version in (scripted, model):
        torch.testing.assert_close(version(x.float(), second), expected)
