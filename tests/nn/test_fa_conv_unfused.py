"""What cannot be fused still gives PyG's answer, and PyG's tools work on the layer."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacrev, jvp, vmap
from torch_geometric.data import Data
from torch_geometric.explain import AttentionExplainer, Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.loader import DataLoader
from torch_geometric.nn import FAConv as PyGFAConv
from torch_geometric.nn import HeteroConv, Sequential, to_hetero
from torch_geometric.utils import get_embeddings, get_num_hops

import fastfagcn as ff
from tests.fa_conv_cases import (
    NODES,
    WIDTH,
    Parent,
    assert_all_match,
    assert_like_pyg,
    assert_unfused,
    features,
    gradients,
    small_case,
    training_step,
    twin_stacks,
    twins,
)
from tests.graphs import random_edges
from tests.tolerance import assert_matches

NODE_REGRESSION = {"mode": "regression", "task_level": "node"}


def test_the_default_is_fused_and_a_backend_can_be_chosen(device):
    path = ff.FAConv(WIDTH).which_path(features(device=device))
    assert path.fused and ("cpu" in path.reason) == (device == "cpu")
    layers = twins()
    layers[0].backend = "reference"
    assert_unfused(layers[0], "no kernel")
    assert_like_pyg(layers, *small_case())


def test_a_device_without_kernels():
    conv, x = ff.FAConv(WIDTH, add_self_loops=False).to("meta"), features(dtype=torch.float32, device="meta")
    assert conv.which_path(x) == (False, "no kernel is available or selected for device 'meta'")
    assert conv(x, x, small_case()[2].to("meta")).shape == x.shape


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("aggr", ["mean", "max", "min", "mul", "softmax"])
def test_other_aggregations(device, aggr, flow):
    layers = twins(device=device, aggr=aggr, flow=flow)
    assert_unfused(layers[0], f"aggr={aggr!r}")
    assert_like_pyg(layers, *small_case(device=device), attention=True)


@pytest.mark.parametrize("step", ["propagate", "message", "aggregate"])
@pytest.mark.parametrize("when", ["forward_pre", "forward"])
def test_hooks_see_and_replace_what_they_do_in_pyg(step, when):
    layers, case, seen = twins(), small_case(), []

    def hook(conv, inputs, output=None):
        seen.append(inputs[-1] | {"output": output})
        return None if output is None else 2 * output

    handles = [getattr(conv, f"register_{step}_{when}_hook")(hook) for conv in layers]
    assert_unfused(layers[0], "hook")
    assert_like_pyg(layers, *case)
    torch.testing.assert_close(*seen)
    handles[0].remove()
    assert layers[0].which_path(case[0]).fused


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_an_overridden_message_is_used(dtype):
    def message(self, x_j, alpha_j, alpha_i, edge_weight):
        assert x_j.dtype == edge_weight.dtype == dtype
        return x_j * (alpha_j - alpha_i).sigmoid() * edge_weight.view(-1, 1)

    ours, theirs = twins(dtype=dtype)
    for conv in (ours, theirs):
        conv.message = message.__get__(conv)
    assert_unfused(ours, "overridden")
    case = small_case(dtype)
    assert_matches(ours(*case), theirs(*case))
    with pytest.raises(RuntimeError, match="_alpha"):
        ours(*case, return_attention_weights=True)


class Difference(ff.FAConv):
    def message(self, x_i, x_j, alpha_j, alpha_i, edge_weight):
        return super().message(x_j - x_i, alpha_j, alpha_i, edge_weight)


class Renamed(ff.FAConv):
    pass


def test_subclasses_are_fused_unless_they_override_a_step():
    x, x_0, edge_index = small_case()
    assert Renamed(WIDTH).which_path(x).fused
    conv = Difference(WIDTH).double()
    assert_unfused(conv, "overridden")
    constant = x[:1].expand_as(x)
    for mask in (None, torch.ones(30), None):
        clear_masks(conv) if mask is None else set_masks(conv, mask, edge_index)
        assert torch.equal(conv(constant, x_0, edge_index), 0.1 * x_0)


def test_double_backward(device):
    (x, x_0, edge_index), runs = small_case(device=device), []
    for conv in twins(device=device):
        out, (_, alpha) = conv(x, x_0, edge_index, return_attention_weights=True)
        inputs = (x, x_0, *conv.parameters())
        runs.append(gradients(gradients([out, alpha], inputs, create_graph=True), inputs))
    assert_all_match(*runs)


@pytest.mark.parametrize("cached", [False, True])
def test_torch_func_and_forward_mode(device, cached):
    (x, x_0, edge_index), runs = small_case(device=device), []
    batch = torch.stack([x, x_0]).detach()
    for conv in twins(device=device, cached=cached):

        def layer(x, parameters=None, conv=conv):
            return functional_call(conv, parameters or {}, (x, x_0, edge_index))

        per_sample = vmap(grad(lambda parameters, x: layer(x, parameters).sin().sum()), (None, 0))
        runs.append([layer(x)] if type(conv) is PyGFAConv else [jvp(layer, (x,), (x_0,))[0]])
        with forward_ad.dual_level():
            runs[-1] += [forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x_0))).tangent]
        runs[-1] += [layer(x), jacrev(layer)(x), jvp(layer, (x,), (x_0,))[1], vmap(layer)(batch)]
        runs[-1] += per_sample(dict(conv.named_parameters()), batch).values()
    assert_all_match(*runs)


def test_torch_func_is_reported_and_still_checks_the_graph():
    conv, x = twins()[0], features()
    with pytest.raises(IndexError, match="holds 99"):
        grad(lambda x: conv(x, x, torch.tensor([[99], [99]])).sum())(x)
    reasons = []
    vmap(lambda x: reasons.append(conv.which_path(x).reason) or x)(x)
    assert "torch.func" in reasons[0]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_serves_other_graphs():
    ours, theirs = twins()
    traced = torch.jit.trace(ours, small_case())
    other = (features(20, WIDTH), features(20, WIDTH), random_edges(20, 70)[0])
    assert_matches(traced(*other), theirs(*other))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_script_of_a_parent():
    model, (x, _, edge_index) = Parent(twins(eps=0.7, cached=True)[0]), small_case()
    expected = training_step(model, x, edge_index)
    with pytest.warns(UserWarning, match="torch.jit.script replaces"):
        scripted = torch.jit.script(model)
    assert_all_match(training_step(scripted, x, edge_index), expected)
    assert ff.accelerate(model).conv.which_path(x).fused


@pytest.mark.parametrize("loops", [True, False])
def test_an_edge_mask_scales_messages(loops):
    (x, _, edge_index), mask, runs = small_case(), features(30), []
    for model in reversed(twin_stacks(add_self_loops=loops)):
        set_masks(model, mask, edge_index)
        out = model(x, edge_index)
        runs.append((out, *gradients([out], (x, mask))))
    assert_all_match(*runs)
    assert runs[0][2].any()
    assert_unfused(model.convs[0], "explainer")
    clear_masks(model)
    assert model.convs[0].which_path(x).fused


@pytest.mark.parametrize("algorithm", [lambda: GNNExplainer(epochs=3), AttentionExplainer])
def test_pyg_explainers(algorithm):
    (x, _, edge_index), masks = small_case(), []
    for model in twin_stacks():
        torch.manual_seed(4)
        explainer = Explainer(model, algorithm(), "model", NODE_REGRESSION, edge_mask_type="object")
        masks.append(explainer(x.detach(), edge_index, index=2).edge_mask)
    assert masks[0].any()
    assert_matches(*masks)


def test_signed_explainer_ranks_by_magnitude_and_keeps_the_sign():
    x, edge_index = torch.ones(4, 1), torch.tensor([[1, 0, 2], [1, 1, 3]])
    convs = [ff.FAConv(1, eps=0.0), PyGFAConv(1, eps=0.0)]
    for conv, alpha in zip(convs, (-0.15, -0.63), strict=True):
        torch.nn.init.constant_(conv.att_l.weight, torch.tensor(alpha).atanh())
        torch.nn.init.zeros_(conv.att_r.weight)
    model = Sequential("x, edge_index", [(conv, "x, x, edge_index -> y") for conv in convs])
    explainer = Explainer(
        model, ff.SignedAttentionExplainer(), "model", NODE_REGRESSION, edge_mask_type="object"
    )
    explanation = explainer(x, edge_index, index=1)
    assert explanation.edge_mask.tolist() == pytest.approx([0.63, 0.63, 0.0])
    assert explanation.edge_sign.tolist() == [-1, -1, 0]
    explainer.model = Sequential("x, edge_index", [(torch.nn.ReLU(), "x -> x")])
    with pytest.raises(ValueError, match="no FAConv"):
        explainer(x, edge_index)


def test_signed_explainer_is_aligned_with_the_given_edges():
    conv, (x, _, edge_index) = twins(flow="target_to_source", add_self_loops=False)[0], small_case()
    algorithm = ff.SignedAttentionExplainer()
    explanation = Explainer(Parent(conv), algorithm, "model", NODE_REGRESSION, edge_mask_type="object")(
        x, edge_index
    )
    alpha = conv(x, x, edge_index, return_attention_weights=True)[1][1]
    assert_matches(explanation.edge_mask * explanation.edge_sign, alpha)


def test_batches_hops_and_embeddings():
    graphs = [Data(features(n, WIDTH).detach(), random_edges(n, 2 * n)[0]) for n in range(3, 9)]
    models = twin_stacks()
    assert get_num_hops(models[0]) == 2
    for batch in DataLoader(graphs, batch_size=3):
        assert_all_match(*(get_embeddings(model, batch.x, batch.edge_index) for model in models))


def test_heterogeneous_models_within_one_node_type():
    x, x_0, edge_index = small_case()
    edges = {("v", "to", "v"): edge_index, ("v", "back", "v"): edge_index.flip(0)}
    runs = []
    for conv in twins():
        torch.manual_seed(2)  # to_hetero draws new weights for each edge type
        model = to_hetero(Parent(conv), (["v"], list(edges)))
        grouped = HeteroConv(dict.fromkeys(edges, conv))
        runs.append([model({"v": x}, edges)["v"], grouped({"v": x}, {"v": x_0}, edges)["v"]])
    assert_all_match(*runs)
    across = {("u", "to", "v"): edge_index, ("v", "to", "u"): edge_index}
    model = to_hetero(Parent(twins(add_self_loops=False)[0]), (["u", "v"], list(across)))
    with pytest.raises(TypeError, match="bipartite"):
        model({"u": x, "v": features(NODES, WIDTH)}, across)
