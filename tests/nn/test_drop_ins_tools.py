"""GCNConv, GATConv and APPNP under torch's and PyG's tools, and `accelerate` on whole models."""

import copy
import io
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch.export import Dim
from torch_geometric.explain import AttentionExplainer, Explainer, GNNExplainer
from torch_geometric.utils import coalesce

import fastfagcn as ff
from tests.drop_in_cases import Parent, assert_like_pyg, each_layer, results, twins, weights_for
from tests.fa_conv_cases import WIDTH, assert_all_match, features, gradients, small_case
from tests.graphs import random_edges
from tests.tolerance import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
with_values = pytest.mark.parametrize(
    ("name", "options", "has_values"),
    [
        ("GCNConv", {}, False),
        ("GCNConv", {"improved": True}, True),
        ("APPNP", {}, False),
        ("GATConv", {"bias": False}, False),
        ("GATConv", {"edge_dim": 1}, True),
    ],
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def case_of_size(nodes, has_values, dtype=torch.float64):
    edge_index = coalesce(random_edges(nodes, 3 * nodes)[0])
    return (
        features(nodes, WIDTH, dtype=dtype),
        edge_index,
        *[weights_for(edge_index, dtype=dtype)] * has_values,
    )


def dynamic_shapes(has_values):
    edges = Dim("edges")
    return {0: Dim("nodes")}, {1: edges}, *[{0: edges}] * has_values


@with_values
def test_compile_with_dynamic_sizes(name, options, has_values):
    ours, theirs = twins(name, **options)
    ours.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    assert_like_pyg((ours, theirs), *case_of_size(11, has_values))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_pyg((ours, theirs), *case_of_size(17, has_values))
    x, edge_index, *values = case_of_size(11, has_values)
    edge_index[:, 0] = 99
    with pytest.raises(IndexError, match="holds 99"):
        ours(x, edge_index, *values)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GCNConv", {"cached": True}),
        ("GCNConv", {"aggr": "max"}),
        ("GATConv", {"edge_dim": 1, "aggr": "max"}),
    ],
)
def test_compile_cached_or_unfused(name, options):
    (ours, theirs), (x, edge_index, values) = twins(name, **options), case_of_size(11, True)
    ours.compile(backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert_like_pyg((ours, theirs), x, edge_index, values.detach())


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_a_compiled_layer_prepares_each_of_two_weighted_graphs_once(flow):
    ours, theirs = twins("GCNConv", flow=flow)
    ours.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    ff.graph_cache.clear()
    for case in [case_of_size(11, True), case_of_size(17, True)] * 2:
        assert_like_pyg((ours, theirs), *case)
    assert ff.graph_cache.info().misses == 2


def test_the_output_of_inductor_may_be_edited_in_place():
    (ours, theirs), (x, _, edge_index) = twins("GATConv", bias=False), small_case()
    layers = torch.compile(ours, fullgraph=True), theirs
    assert_all_match(*(gradients([layer(x, edge_index).mul_(2)], x) for layer in layers))


def test_compiled_appnp_drops_edges():
    conv = torch.compile(ff.APPNP(2, 0.0, dropout=0.5), backend="aot_eager", fullgraph=True, dynamic=True)
    assert conv(torch.ones(100, 1), torch.arange(100).expand(2, -1)).unique().tolist() == [0, 2 * 2]


@with_values
def test_export_with_dynamic_sizes(name, options, has_values):
    ours, theirs = twins(name, **options)
    program = torch.export.export(
        ours, case_of_size(11, has_values), dynamic_shapes=dynamic_shapes(has_values)
    )
    assert any("by_handle" in str(node.target) for node in program.graph.nodes)
    case = case_of_size(20, has_values)
    assert_all_match(results(program.module(), *case)[:2], results(theirs, *case)[:2])


def test_an_exported_pair_may_have_more_or_fewer_targets_than_sources():
    ours, theirs = twins("GATConv")

    def case(sources, targets):
        return (
            (features(sources, WIDTH), features(targets, WIDTH)),
            random_edges(sources, 30, 0, targets)[0],
            None,
            None,
            True,
        )

    shapes = (
        ({0: Dim("sources")}, {0: Dim("targets")}),
        {1: Dim("edges")},
        None,
        None,
        None,
    )
    model = torch.export.export(ours, case(5, 7), dynamic_shapes=shapes).module()
    for arguments in (case(6, 11), case(11, 6)):
        torch.testing.assert_close(model(*arguments), theirs(*arguments))


@pytest.mark.parametrize("name", ["GCNConv", "GATConv"])
def test_an_onnx_model_serves_other_graphs(name):
    options = {"edge_dim": 1} if name == "GATConv" else {}
    ours, theirs = (layer.eval() for layer in twins(name, dtype=torch.float32, **options))
    first, second = (tuple(t.detach() for t in case_of_size(n, True, torch.float32)) for n in (11, 20))
    shapes = {0: Dim.DYNAMIC}, {1: Dim.DYNAMIC}, {0: Dim.DYNAMIC}
    (out,) = torch.onnx.export(Parent(ours).eval(), first, dynamic_shapes=shapes, dynamo=True, verbose=False)(
        *second
    )
    assert_matches(out, theirs(*second))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GCNConv", {}),
        ("APPNP", {}),
        ("GATConv", {}),
        ("GATConv", {"concat": False, "residual": True, "edge_dim": 1}),
    ],
)
def test_a_traced_onnx_model_follows_its_dynamic_axes(name, options):
    onnxruntime = pytest.importorskip("onnxruntime")
    ours, theirs = (Parent(layer).eval() for layer in twins(name, dtype=torch.float32, **options))
    axes, file = {"x": {0: "n"}, "edges": {1: "E"}, "values": {0: "E"}}, io.BytesIO()
    cases = [tuple(t.detach() for t in case_of_size(n, bool(options), torch.float32)) for n in (12, 7, 20)]
    names = list(axes)[: len(cases[0])]
    torch.onnx.export(
        ours, cases[0], file, input_names=names, dynamic_axes=axes, dynamo=False, opset_version=18
    )
    session = onnxruntime.InferenceSession(file.getvalue())
    for case in cases:
        (out,) = session.run(None, {key: tensor.numpy() for key, tensor in zip(names, case, strict=True)})
        assert_matches(torch.from_numpy(out), theirs(*case))


@each_layer
def test_copying_and_scripting(name):
    options = {} if name == "GATConv" else {"cached": True}
    model, (x, _, edge_index) = Parent(twins(name, **options)[0]), small_case()
    expected = model(x, edge_index)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    if name != "GATConv":  # PyG's own cannot be scripted
        with pytest.warns(UserWarning, match="torch.jit.script replaces"):
            copies.append(torch.jit.script(model))
    for other in copies:
        assert_matches(other(x, edge_index), expected)


@with_values
def test_transforms_and_double_backward(name, options, has_values):
    layers, (x, *rest) = twins(name, **options), case_of_size(5, has_values)
    assert_matches(*(torch.func.jacfwd(layer)(x, *rest) for layer in layers))
    assert torch.autograd.gradgradcheck(lambda x: layers[0](x, *rest), x, fast_mode=True)


@each_layer
def test_an_overridden_message_and_several_aggregations(name):
    layers, (x, _, edge_index) = twins(name), small_case()
    for layer in layers:
        layer.message = lambda stock=layer.message, **arguments: stock(**arguments).sin()
    assert_like_pyg(layers, x, edge_index)
    assert_like_pyg(twins(name, aggr=["sum", "max"], aggr_kwargs={"mode": "sum"}), x, edge_index)


def test_a_hook_on_lin_stays_fused_and_one_on_lin_edge_is_called():
    layers, case = twins("GATConv", edge_dim=1), case_of_size(9, True)
    for linear, is_fused in ("lin", True), ("lin_edge", False):
        for layer in layers:
            getattr(layer, linear).register_forward_hook(lambda _, inputs, out: out.tanh())
        assert layers[0].which_path(case[0]).fused == is_fused
        assert_like_pyg(layers, *case)


@pytest.mark.parametrize(
    ("model_class", "algorithm"),
    [(pyg.GCN, lambda: GNNExplainer(3)), (pyg.GAT, lambda: GNNExplainer(3)), (pyg.GAT, AttentionExplainer)],
)
def test_explainers(model_class, algorithm):
    model, (x, _, edge_index), masks = model_class(WIDTH, 6, 2, 3), small_case(torch.float32), []
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    for version in (model, ff.accelerate(copy.deepcopy(model))):
        torch.manual_seed(2)
        explainer = Explainer(version, algorithm(), "model", config, edge_mask_type="object")
        masks.append(explainer(x.detach(), edge_index, index=1).edge_mask)
    assert_matches(*masks)
    assert version.convs[0].which_path(x).fused


def linear_then_appnp():
    return pyg.Sequential("x, e", [(torch.nn.Linear(WIDTH, 3), "x -> x"), (pyg.APPNP(4, 0.3), "x, e -> x")])


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.GCN(WIDTH, 8, 2, 3, dropout=0.2),
        lambda: pyg.GAT(WIDTH, 8, 2, 3, heads=2),
        linear_then_appnp,
    ],
    ids=["GCN", "GAT", "APPNP"],
)
def test_a_script_follows_the_same_loss_curve(make, device):
    edge_index, nodes = random_edges(100, 200)
    edge_index, x, curves = edge_index.to(device), features(nodes, WIDTH, device=device).detach(), []
    for switch in (lambda model: model, ff.accelerate):
        torch.manual_seed(1)
        model, losses = make().to(device, torch.float64), []
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        switch(model)
        for _ in range(30):
            optimizer.zero_grad()
            losses.append(torch.nn.functional.cross_entropy(model(x, edge_index), x[:, :3].argmax(1)))
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses))
    layers = [module for module in model.modules() if isinstance(module, pyg.MessagePassing)]
    assert all(layer.which_path(x).fused for layer in layers) and curves[0][-1] < 0.9 * curves[0][0]
    assert_matches(*curves)


class Homogeneous(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.GATConv((-1, -1), 3, heads=2, add_self_loops=False)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index).relu()


def test_heterogeneous_models():
    x = {"a": torch.randn(5, 3), "b": torch.randn(8, 2)}
    kinds = [("a", "to", "a"), ("a", "to", "b"), ("b", "to", "a")]
    edges = {(s, r, t): random_edges(len(x[s]), 20, 0, len(x[t]))[0] for s, r, t in kinds}

    def by_hand():
        convs = [pyg.GCNConv(3, 6), Homogeneous().conv, Homogeneous().conv]
        return pyg.HeteroConv(dict(zip(kinds, convs, strict=True)))

    def traced(switch=lambda model: model):
        return pyg.to_hetero(switch(Homogeneous()), (list(x), kinds))

    def run(make, ours):
        torch.manual_seed(1)
        model = make()
        assert sum(isinstance(module, (ff.GATConv, ff.GCNConv)) for module in model.modules()) == ours
        return model(x, edges)

    torch.testing.assert_close(run(lambda: ff.accelerate(by_hand()), 3), run(by_hand, 0))
    torch.testing.assert_close(run(lambda: ff.accelerate(traced()), 3), run(traced, 0))
    torch.testing.assert_close(run(lambda: traced(ff.accelerate), 3), run(traced, 0))


def test_the_report_says_what_was_converted_or_left_and_why():
    mine = type("Mine", (pyg.GCNConv,), {})(2, 2)
    layers = [pyg.APPNP(1, 0.1), pyg.GATConv(2, 2, aggr="max"), ff.FAConv(2), pyg.SAGEConv(2, 2), mine]
    model, rows = torch.nn.ModuleList([*layers, torch.nn.ReLU()]), []
    assert ff.accelerate(model, report=rows.append) is model
    assert [(row.layer, row.converted) for row in rows] == [(layer, k < 2) for k, layer in enumerate(layers)]
    reasons = ["fused kernels", "unfused, because aggr='max'", "already", "rewritten", "rewritten"]
    assert all(reason in str(row) for reason, row in zip(reasons, rows, strict=True))
    with pytest.raises(TypeError, match="report must"):
        ff.accelerate(model, report=True)
