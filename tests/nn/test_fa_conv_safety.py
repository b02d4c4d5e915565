"""Where PyG's FAConv fails or misleads, ours gives the right result or a clear error."""

import copy
import pickle
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch_geometric.utils import degree, k_hop_subgraph, remove_self_loops

import fastfagcn as ff
from fastfagcn.checks import MAX_WIDTH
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
)
from tests.graphs import random_edges
from tests.tolerance import assert_matches

EDGES = torch.tensor([[0, 1, 2], [1, 2, 0]])
UNNORMALIZED = {"normalize": False}


def no_warnings():
    return warnings.catch_warnings(action="error", category=UserWarning)


@both_paths
def test_cached_reuses_the_first_graph_and_warns_of_another(device, path):
    (ours, theirs), (x, x_0, edge_index) = twins(device=device, cached=True), small_case(device=device)
    path(ours)
    with no_warnings():
        for same in (edge_index, edge_index, edge_index.clone(), edge_index.int(), edge_index.flip(1)):
            assert_like_pyg((ours, theirs), x, x_0, same, attention=True)
    ours(x, x_0, edge_index)
    for other in (edge_index[:, :5], edge_index.flip(0), edge_index.fill_(1)):
        with pytest.warns(UserWarning, match="another graph"):
            assert_like_pyg((ours, theirs), x, x_0, other, attention=True)


@both_paths
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_cached_with_another_number_of_nodes(path, flow):
    (ours, theirs), case = twins(cached=True, flow=flow), small_case()
    assert_like_pyg((path(ours), theirs), *case)
    with pytest.warns(UserWarning, match="another graph"):
        assert_like_pyg((ours, theirs), features(12, WIDTH), features(12, WIDTH), case[2], attention=True)
    with pytest.warns(UserWarning, match="another graph"), pytest.raises(IndexError, match="3 nodes"):
        ours(features(3, WIDTH), features(3, WIDTH), EDGES)


@pytest.mark.parametrize(
    "forget",
    [
        lambda conv: conv.reset_parameters(),
        lambda conv: setattr(conv, "cached", False),
        lambda conv: setattr(conv, "_cached_edge_index", None),
    ],
)
def test_a_kept_graph_can_be_forgotten(forget):
    (ours, theirs), (x, x_0, edge_index) = twins(), small_case()
    ours.cached = True
    ours(x, x_0, edge_index)
    assert ours._cached_edge_index is not None and ours._cached_adj_t is None
    forget(ours)
    theirs.load_state_dict(ours.state_dict())
    with no_warnings():
        assert_like_pyg((ours, theirs), x, x_0, EDGES)
    assert (ours._cached_edge_index is not None) == ours.cached


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda conv: pickle.loads(pickle.dumps(conv))])
def test_a_kept_graph_survives_copying_and_loading(device, duplicate):
    conv, (x, x_0, edge_index) = twins(device=device, cached=True)[0], small_case(device=device)
    expected = [conv(x, x_0, edge_index) for _ in range(2)]
    other = duplicate(conv)
    other.load_state_dict(conv.state_dict())
    with pytest.warns(UserWarning, match="another graph"):
        assert torch.equal(other(x, x_0, EDGES.to(device)), expected[0])


@both_paths
@pytest.mark.filterwarnings("ignore:a layer with cached")
@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("loops", [True, False])
def test_editing_a_returned_index_changes_nothing(path, cached, loops):
    conv, (x, x_0, edge_index) = path(twins(cached=cached, add_self_loops=loops)[0]), small_case()
    expected = results(conv, x, x_0, edge_index.clone())
    for _ in range(2):
        conv(x, x_0, edge_index.clone(), return_attention_weights=True)[1][0].zero_()
        assert_all_match(results(conv, x, x_0, edge_index), expected)


@both_paths
def test_a_kept_graph_follows_dtype_and_device(device, path):
    (ours, theirs), (x, x_0, edge_index) = twins(dtype=torch.bfloat16), small_case(torch.bfloat16)
    path(ours).cached = True
    ours(x, x_0, edge_index)
    for place, dtype in ((device, torch.float64), ("cpu", torch.float32), (device, torch.bfloat16)):
        arguments = (x.to(place, dtype), x_0.to(place, dtype), edge_index.to(place))
        with no_warnings():
            out = ours.to(place, dtype)(*arguments)
        assert out.dtype == dtype
        assert_matches(out, theirs.double()(x.double(), x_0.double(), edge_index))


def test_without_loops_a_node_with_no_incoming_edge_sends_nothing():
    x = features(2, WIDTH)
    for conv in twins(add_self_loops=False):
        assert torch.equal(conv(x, x, torch.tensor([[0], [1]])), 0.1 * x)


@both_paths
@pytest.mark.parametrize("num_targets", [None, 1])
def test_a_subgraph_with_the_full_degrees_gives_the_full_result(path, num_targets):
    (edge_index, nodes), conv = random_edges(50, 500), path(twins()[0])
    x = features(nodes, WIDTH)
    subset, sub_edges, _, _ = k_hop_subgraph(0, 1, edge_index, relabel_nodes=True, directed=True)
    degrees = degree(remove_self_loops(edge_index)[0][1], nodes) + 1
    graph = ff.Graph(sub_edges, len(subset), num_targets=num_targets, degrees=degrees[subset])
    out = conv(x[subset], x[subset][:num_targets], graph)
    assert len(out) == (num_targets or len(subset))
    assert_matches(out[0], conv(x, x, edge_index)[0])


@both_paths
def test_an_eps_parameter_at_zero_is_trained(path):
    conv, case = path(twins()[0]), small_case()
    conv.eps = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
    conv(*case).sum().backward()
    assert_matches(conv.eps.grad, case[1].sum())


@both_paths
@pytest.mark.parametrize("shape", [(WIDTH,), (NODES, 1), (1, WIDTH), (1,)])
def test_x_0_may_broadcast(path, shape):
    (ours, theirs), (x, _, edge_index) = twins(), small_case()
    assert_like_pyg((path(ours), theirs), x, features(*shape), edge_index)


@both_paths
def test_int32_without_loops_at_a_width_where_pyg_fails(path):
    (ours, theirs), x, edge_index = twins(16, add_self_loops=False), features(NODES, 16), small_case()[2]
    assert_all_match(results(path(ours), x, x, edge_index.int()), results(theirs, x, x, edge_index))


@both_paths
def test_a_column_of_weights_is_flattened(path):
    (ours, theirs), case, weights = twins(normalize=False), small_case(), features(30)
    assert_matches(path(ours)(*case, weights.unsqueeze(1)), theirs(*case, weights))


@both_paths
@pytest.mark.parametrize(
    ("node_dim", "shape"),
    [(-2, (3, NODES, WIDTH)), (-2, (2, 3, NODES, WIDTH)), (0, (NODES, 2, WIDTH)), (1, (2, NODES, 3, WIDTH))],
)
def test_batched_features(device, path, node_dim, shape):
    ours, theirs = twins(device=device, node_dim=node_dim)[0], twins(device=device)[1]
    x, x_0, edge_index = features(*shape, device=device), features(*shape, device=device), EDGES.to(device)
    out, (_, alpha) = path(ours)(x, x_0, edge_index, return_attention_weights=True)

    def one_by_one(x, x_0):
        if x.dim() > 2:
            return [torch.stack(parts) for parts in zip(*map(one_by_one, x, x_0), strict=True)]
        out, (_, alpha) = theirs(x, x_0, edge_index, return_attention_weights=True)
        return out, alpha.unsqueeze(1)

    expected = [
        y.movedim(-2, node_dim) for y in one_by_one(x.movedim(node_dim, -2), x_0.movedim(node_dim, -2))
    ]
    expected[1] = expected[1].squeeze(-1)
    assert_all_match(
        (out, alpha, *gradients([out, alpha], (x, x_0, *ours.parameters()))),
        (*expected, *gradients(expected, (x, x_0, *theirs.parameters()))),
    )


def test_an_empty_batch():
    x = features(0, NODES, WIDTH)
    out = twins()[0](x, x, EDGES)
    assert out.shape == gradients([out], x)[0].shape == x.shape


@both_paths
def test_decomposed_layers_is_ignored(path):
    ours = twins(decomposed_layers=2)[0]
    ours.decomposed_layers = 3
    assert_like_pyg((path(ours), twins()[1]), *small_case())


@pytest.mark.parametrize(
    "options", [{"aggr": None}, {"aggr": ["sum", "max"]}, {"dropout": 1.5}, {"dropout": -0.1}]
)
def test_bad_options_are_refused_at_construction(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} must"):
        ff.FAConv(WIDTH, **options)


BAD_ARGUMENTS = [
    ({}, {"edge_index": torch.tensor([[99], [99]])}, IndexError, "holds 99, .* 6 nodes"),
    ({}, {"edge_index": torch.tensor([[-1], [-1]])}, IndexError, "holds -1, .* 6 nodes"),
    ({}, {"edge_index": torch.tensor([[0], [6]])}, IndexError, r"edge_index\[1\] holds 6"),
    ({"flow": "target_to_source"}, {"edge_index": torch.tensor([[0], [6]])}, IndexError, r"\[1\] holds 6"),
    ({"add_self_loops": False}, {"edge_index": torch.tensor([[-2], [0]])}, IndexError, r"\[0\] holds -2"),
    ({}, {"edge_index": torch.tensor([[2**32], [0]])}, IndexError, "holds 4294967296"),
    ({}, {"edge_index": EDGES.bool()}, TypeError, "edge_index must .* got torch.bool"),
    ({}, {"edge_index": EDGES.float()}, TypeError, "edge_index must .* got torch.float32"),
    ({}, {"edge_index": EDGES.t()}, ValueError, r"edge_index must have shape \(2, E\), got \(3, 2\)"),
    ({}, {"edge_index": EDGES[0]}, ValueError, r"edge_index must have shape \(2, E\), got \(3,\)"),
    (
        {},
        {"edge_index": torch.eye(6).long()},
        ValueError,
        r"edge_index must have shape \(2, E\), got \(6, 6\)",
    ),
    ({}, {"edge_index": EDGES.numpy()}, TypeError, "edge_index must be a tensor, .* got ndarray"),
    ({}, {"edge_index": EDGES.to("meta")}, ValueError, "edge_index is on meta"),
    ({}, {"edge_index": ff.Graph(EDGES, 5)}, ValueError, "x has 6 nodes, but edge_index is a Graph of 5"),
    ({}, {"edge_index": ff.Graph(EDGES, 6, self_loops=False)}, ValueError, "needs Graph.*self_loops=True"),
    ({}, {"edge_index": ff.Graph(EDGES, 6, normalize=False)}, ValueError, "needs Graph.*normalize=True"),
    (
        UNNORMALIZED,
        {"edge_index": ff.Graph(EDGES, 6, self_loops=False)},
        ValueError,
        "needs.*normalize=False",
    ),
    ({"flow": "target_to_source"}, {"edge_index": ff.Graph(EDGES, 6)}, ValueError, "flow="),
    ({}, {"edge_weight": torch.ones(3)}, ValueError, "edge_weight needs normalize=False"),
    (UNNORMALIZED, {}, ValueError, "edge_weight is needed with normalize=False"),
    (UNNORMALIZED, {"edge_weight": torch.ones(4)}, ValueError, r"edge_weight must have shape \(3,\)"),
    (UNNORMALIZED, {"edge_weight": torch.ones(3, 3)}, ValueError, r"edge_weight must have shape \(3,\)"),
    (UNNORMALIZED, {"edge_weight": [1.0] * 3}, TypeError, "edge_weight must be a tensor"),
    ({}, {"x_0": torch.ones(6, 1, WIDTH)}, ValueError, r"x_0 must broadcast to the output's shape \(6, 4\)"),
    ({}, {"x_0": torch.ones(5, WIDTH)}, ValueError, "x_0 must broadcast"),
    ({}, {"x_0": torch.ones(6, WIDTH, dtype=torch.cfloat)}, TypeError, "x_0 must be real"),
    ({}, {"x_0": None}, TypeError, "x_0 must be a tensor unless eps is the number 0"),
    ({}, {"x": torch.ones(6, 5)}, ValueError, r"x must have the layer's 4 channels, got shape \(6, 5\)"),
    ({}, {"x": torch.ones(WIDTH)}, ValueError, "x must have nodes in dimension"),
    ({"node_dim": -1}, {}, ValueError, "node_dim=-1"),
    ({}, {"x": torch.ones(6, WIDTH).double()}, TypeError, "x has dtype torch.float64, but the layer"),
    ({}, {"x": torch.ones(6, WIDTH).long()}, TypeError, "x must be float32"),
    ({}, {"x": torch.ones(6, WIDTH, device="meta")}, ValueError, "edge_index is on cpu, but x is on meta"),
    (
        {},
        {"x": torch.ones(6, WIDTH, device="meta"), "edge_index": EDGES.to("meta")},
        ValueError,
        "x is on meta, but the layer is on cpu",
    ),
    ({}, {"x": (torch.ones(6, WIDTH),) * 2}, TypeError, "does not support bipartite input"),
    ({"eps": "0.1"}, {}, TypeError, "eps must be a number"),
    ({"eps": torch.ones(2)}, {}, ValueError, "eps must have one element"),
    ({"eps": torch.ones(1, device="meta")}, {}, ValueError, "eps is on meta"),
    ({}, {"x_0": torch.ones(6, WIDTH, device="meta")}, ValueError, "x_0 is on meta"),
    ({}, {"x_0": torch.ones(6, WIDTH).to_sparse()}, TypeError, "x_0 must be a dense tensor"),
    ({}, {"x": torch.ones(6, WIDTH).to_sparse()}, TypeError, "x must be a dense tensor"),
    ({}, {"edge_index": torch.tensor([[-1], [0]], dtype=torch.int8)}, IndexError, "holds -1"),
]


@both_paths
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(("options", "changes", "error", "message"), BAD_ARGUMENTS)
def test_bad_arguments_are_named_and_leave_nothing_behind(path, cached, options, changes, error, message):
    conv = path(ff.FAConv(WIDTH, cached=cached, **options))
    good = {"x": torch.ones(6, WIDTH), "x_0": torch.ones(6, WIDTH), "edge_index": EDGES}
    with pytest.raises(error, match=message):
        conv(**good | changes)
    assert conv._cached_edge_index is None and conv._alpha is None


@pytest.mark.parametrize("scorer", ["att_l", "att_r"])
@pytest.mark.parametrize(
    ("weight", "error", "message"),
    [
        (torch.ones(1, WIDTH - 1), ValueError, "3 channels"),
        (torch.ones(2, WIDTH), ValueError, r"scorer of shape \(2, 4\)"),
        (torch.ones(1, WIDTH, device="meta"), ValueError, "the layer is on meta"),
        (torch.ones(1, WIDTH).double(), TypeError, "the layer has torch.float64"),
    ],
)
def test_each_scorer_is_checked_before_a_kernel_reads_it(scorer, weight, error, message):
    conv = ff.FAConv(WIDTH)
    getattr(conv, scorer).weight = torch.nn.Parameter(weight)
    with pytest.raises(error, match=message):
        conv(*small_case(torch.float32))


def test_a_dropout_assigned_later_is_checked():
    conv = twins()[0]
    conv.dropout = 1.5
    with pytest.raises(ValueError, match="dropout must be between 0 and 1"):
        conv(*small_case())


def test_features_too_wide_for_the_kernels_are_not_fused():
    layers, x = twins(MAX_WIDTH + 1), features(3, MAX_WIDTH + 1).detach()
    assert "at most" in layers[0].which_path(x).reason
    assert_matches(*(conv(x, x, EDGES) for conv in layers))


def test_deepcopy_after_a_call_that_failed_half_way():
    conv, case = twins()[0], small_case()
    handle = conv.register_aggregate_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        conv(*case)
    handle.remove()
    assert torch.equal(copy.deepcopy(conv)(*case), conv(*case))


class LargestTensor(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        self.numel = max([self.numel, *(t.numel() for t in tree_leaves(out) if isinstance(t, torch.Tensor))])
        return out


@pytest.mark.parametrize("normalize", [True, False])
def test_no_tensor_has_a_row_of_features_for_each_edge(normalize):
    (edge_index, nodes), sizes = random_edges(20, 1000), []
    x, weights = features(nodes, 32), None if normalize else features(1000)
    for conv in twins(32, normalize=normalize, dropout=0.5):
        with LargestTensor() as largest:
            results(conv, x, x, edge_index, weights, attention=True)
        sizes.append(largest.numel)
    assert sizes[0] <= 2 * 1020 and sizes[1] > 30 * 1000
