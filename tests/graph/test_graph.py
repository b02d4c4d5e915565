import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import fastfagcn as ff
from fastfagcn.graph import schedule, undirected
from fastfagcn.graph.structure import MAX_SIZE
from fastfagcn.kernels.sort_edges import sort_edges, sort_edges_with_torch
from tests.graphs import AWKWARD, both_ways, edge_lists, random_edges, with_hubs
from tests.tolerance import assert_matches
from tests.torchscript import jit_trace, needs_torchscript
from tests.wrapped import Wrapped

EDGES = torch.tensor([[0, 1, 2], [1, 2, 0]])
LARGE = 70_000  # With so many nodes or edges, the CPU sorts in another way.


def assert_right_gradient(function, weights):
    # Autograd makes the zeros for a missing gradient in C++, where a pretended GPU cannot place them.
    assert torch.autograd.gradcheck(function, weights, check_undefined_grad=weights.is_cpu)


def assert_sorters_agree(edge_index, *arguments):
    native, portable = sort_edges(edge_index, *arguments), sort_edges_with_torch(edge_index, *arguments)
    assert native[2:-1] == portable[2:-1]
    assert_matches(native.degree_scale, portable.degree_scale)
    for ours, theirs in zip(
        native.incoming + native.outgoing, portable.incoming + portable.outgoing, strict=True
    ):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)


@pytest.mark.parametrize(("nodes", "edges"), [(40, 250), (40, 1300), (40, 5100), (9000, 140_000)])
@pytest.mark.parametrize("extra_sources", [0, LARGE])
def test_rows_of_every_length_are_sorted(device, nodes, edges, extra_sources):
    assert_sorters_agree(random_edges(nodes, edges)[0].to(device), nodes + extra_sources, nodes, True, True)


def test_native_and_portable_sorters_agree(device):
    @given(
        edge_lists(),
        st.booleans(),
        st.booleans(),
        st.sampled_from([torch.int32, torch.int64]),
        st.sampled_from([0, 0, 1, 2, LARGE]),
    )
    def agree(edges, drop_loops, add_loops, dtype, extra_sources):
        edge_index = edges[0].to(device, dtype).t().contiguous().t()
        assert_sorters_agree(edge_index, edges[1] + extra_sources, edges[1], drop_loops, add_loops)

    agree()


@pytest.mark.parametrize("hub_degree", [300, 1100])  # which decides a GPU's algorithm
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_sorting_a_larger_graph(device, threads, hub_degree):
    edge_index = torch.cat([random_edges(3000, LARGE)[0], with_hubs(40, hub_degree)[0]], 1).to(device)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_sorters_agree(edge_index, 3000, 3000, True, True)
    finally:
        torch.set_num_threads(before)


def test_conventions_are_those_of_pyg(device):
    from torch_geometric.nn.conv.gcn_conv import gcn_norm

    @settings(max_examples=50)
    @given(edge_lists(), st.booleans(), st.sampled_from(["none", "fixed", "trained"]))
    def agree(edges, loops, weighting):
        edge_index, nodes = edges
        weights = None if weighting == "none" else torch.rand(edge_index.shape[1], dtype=torch.float64) + 0.1
        if weighting == "trained":
            weights.requires_grad_()
        graph = ff.Graph(edge_index.to(device), nodes, None if weights is None else weights.to(device), loops)
        expected_index, expected = gcn_norm(edge_index, weights, nodes, False, loops, dtype=torch.float64)
        assert torch.equal(graph.edge_index.cpu(), expected_index)
        assert_matches(graph.weights(torch.float64), expected)

    agree()


@pytest.mark.parametrize("loops", [False, True])
def test_trained_weights_are_normalised_on_every_call(device, loops):
    edge_index = AWKWARD["duplicates and loops"][0].to(device)
    weights = (torch.rand(8, dtype=torch.float64, device=device) + 0.5).requires_grad_()
    x = torch.randn(4, 3, dtype=torch.float64, device=device)
    graph = ff.Graph(edge_index, 4, weights, loops)
    for _ in range(2):
        ff.spmm(x, graph).sum().backward()
        with torch.no_grad():
            weights += torch.rand_like(weights)
        assert_matches(ff.spmm(x, graph), ff.spmm(x, ff.Graph(edge_index, 4, weights.detach(), loops)))
    assert_right_gradient(lambda w: ff.spmm(x, ff.Graph(edge_index, 4, w, loops)), weights)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("loops", "normalize"), [(True, True), (False, False), (False, "mean"), (True, "mean")]
)
def test_a_rectangle_is_the_first_rows_of_the_square(loops, normalize, weighted):
    edge_index, nodes = random_edges(12, 40, targets=5)
    x, weights = torch.randn(nodes, 3), torch.rand(40) if weighted else None
    rectangle = ff.Graph(edge_index, nodes, weights, loops, normalize, num_targets=5)
    assert_matches(
        ff.spmm(x, rectangle), ff.spmm(x, ff.Graph(edge_index, nodes, weights, loops, normalize))[:5]
    )


def test_given_degrees_and_scales():
    graph = ff.Graph(EDGES, 3, self_loops=False, degrees=torch.tensor([1, 4, 0]))
    assert graph.edge_weight.tolist() == [0.5, 0, 0]
    assert graph.with_scales(torch.tensor([1.0, 2, 3]), torch.tensor([5.0, 7, 11])).edge_weight.tolist() == [
        10,
        21,
        11,
    ]


def test_undirected(device, monkeypatch):
    monkeypatch.setattr(undirected, "_BLOCK_EDGES", 16)

    @settings(max_examples=50)
    @given(edge_lists())
    def is_simple(edges):
        graph = ff.Graph.undirected(edges[0].to(device), edges[1])
        pairs = {(j, i) for j, i in both_ways(*edges)[0].t().tolist() if i != j}
        assert sorted(map(tuple, graph.edge_index.t().tolist())) == sorted(pairs)
        assert graph.is_symmetric and not graph.has_duplicates

    is_simple()


def test_a_symmetric_graph_shares_its_directions(device):
    edge_index, nodes = AWKWARD["symmetric"]
    for graph in (ff.Graph(edge_index.to(device), nodes), ff.Graph(edge_index, nodes).to(device)):
        assert graph.is_symmetric and graph.incoming.neighbors is graph.outgoing.neighbors
    assert not ff.Graph(*AWKWARD["directed"]).is_symmetric


def test_chunks_are_capped_and_cover_each_hub(monkeypatch):
    monkeypatch.setattr(schedule, "MAX_CHUNKS", 20)
    side = ff.Graph(*random_edges(8, 30_000)).incoming
    work = side.work.view(-1, 4)
    hubs, chunks = work[: side.num_hubs], work[side.num_hubs :]
    assert 0 < side.num_chunks <= 20 and (chunks[:, 2] - chunks[:, 1]).max() <= side.longest
    assert hubs[:, 0].tolist() == (side.offsets.diff() > side.longest).nonzero().flatten().tolist()
    for row, first, end, _ in hubs.tolist():
        covered = [edge for _, begin, stop, _ in chunks[first:end].tolist() for edge in range(begin, stop)]
        assert covered == list(range(side.offsets[row], side.offsets[row + 1]))


def test_it_owns_its_data_and_survives_copying(device):
    edge_index, weights = EDGES.to(device, copy=True), torch.rand(3, device=device)
    with torch.inference_mode():
        graph = ff.Graph(edge_index, 3, weights, self_loops=False)
    x = torch.randn(3, 2, device=device, requires_grad=True)
    expected = ff.spmm(x, graph)
    edge_index.zero_(), weights.zero_()
    for other in (graph, copy.deepcopy(graph), pickle.loads(pickle.dumps(graph)), graph.to("cpu").to(device)):
        out = ff.spmm(x, other)
        out.sum().backward()
        assert torch.equal(out, expected)


@pytest.mark.parametrize("sort", [sort_edges, sort_edges_with_torch])
@pytest.mark.parametrize("edge", [(0, 3), (-1, 0), (99, 99), (2**32, 0), (0, -(2**40))])
def test_index_out_of_range(device, sort, edge):
    edge_index = torch.cat([EDGES, torch.tensor(edge).unsqueeze(1)], 1).to(device)
    with pytest.raises(IndexError, match=rf"edge_index\[[01]\] holds {max(edge, key=abs)}, .* 3 nodes"):
        sort(edge_index, 3, 3, True, True)
    assert ff.Graph(EDGES.to(device), 3).num_edges == 6


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"edge_index": EDGES.float()}, TypeError, "edge_index must be int64, int32"),
        ({"edge_index": EDGES.bool()}, TypeError, "edge_index must be int64, int32"),
        ({"edge_index": EDGES.tolist()}, TypeError, "edge_index must be a tensor"),
        ({"edge_index": EDGES.to_sparse()}, TypeError, "edge_index must be a dense"),
        ({"edge_index": EDGES.t()}, ValueError, "edge_index must have shape .* transpose"),
        ({"edge_index": EDGES[:, :1].expand(2, 2**31)}, ValueError, "edge_index has 2,147,483,648 edges"),
        ({"num_nodes": MAX_SIZE + 1}, ValueError, "num_nodes is"),
        ({"num_nodes": -1}, ValueError, "num_nodes must be at least 0"),
        ({"num_nodes": 3.0}, TypeError, "num_nodes must be an integer"),
        ({"num_targets": 4}, ValueError, "num_targets must be at most"),
        ({"num_targets": 2}, IndexError, r"edge_index\[1\] holds 2, .* 2 targets"),
        ({"edge_weight": torch.ones(3, 1)}, ValueError, r"edge_weight must have shape \(3,\)"),
        ({"edge_weight": torch.ones(3, device="meta")}, ValueError, "edge_weight is on meta"),
        (
            {"edge_weight": -2 * torch.ones(3)},
            ValueError,
            "edge_weight must not be negative, but node 0 has -1",
        ),
        ({"normalize": "sum"}, ValueError, "normalize must be True, False or 'mean'"),
        (
            {"edge_index": EDGES[:, [0, 2]], "num_targets": 2, "self_loops": False},
            ValueError,
            r"degrees=.*Graph\.bipartite",
        ),
        ({"degrees": torch.ones(2)}, ValueError, "degrees must have shape"),
        ({"degrees": -torch.ones(3)}, ValueError, "degrees must not be negative"),
        ({"degrees": torch.ones(3), "normalize": False}, ValueError, "degrees has no effect"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        ff.Graph(**{"edge_index": EDGES, "num_nodes": 3} | changes)


def test_edges_that_cannot_be_read_are_refused():
    x = torch.ones(3, 2)
    with pytest.raises(ValueError, match="edge_index cannot be batched"):
        torch.vmap(lambda edges: ff.spmm(x, ff.Graph(edges, 3)))(torch.stack([EDGES, EDGES]))
    with pytest.raises(TypeError, match="edge_index must be a plain tensor"):
        ff.Graph(Wrapped(EDGES), 3)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(TypeError, match="prepare the Graph"):
        ff.Graph(EDGES, 3)
    conv = ff.FAConv(2)
    assert torch.equal(conv(x, x, EDGES), conv(x, x, Wrapped(EDGES)))  # compared with the cached copy


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("trace", [torch.export.export, pytest.param(jit_trace, marks=needs_torchscript)])
@pytest.mark.parametrize("model", [ff.FAGCN, ff.SATA])
def test_tracing_a_model_asks_for_a_prepared_graph(model, trace):
    with pytest.raises(TypeError, match="prepare the Graph beforehand"):
        trace(model(2, 4, 2).eval(), (torch.ones(3, 2), EDGES))


@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
def test_transforms_follow_the_given_weights(self_loops, normalize):
    edge_index, nodes = random_edges(5, 14)
    x, (weights, step) = torch.randn(nodes, 2).double(), torch.rand(2, 14).double() + 0.1

    def product(weights):
        return ff.spmm(x, ff.Graph(edge_index, nodes, weights, self_loops, normalize))

    expected = torch.autograd.functional.jacobian(product, weights) @ step
    assert_matches(torch.func.jvp(product, (weights,), (step,))[1], expected)
    assert_matches(torch.func.jacfwd(product)(weights) @ step, expected)
    with forward_ad.dual_level():
        assert_matches(forward_ad.unpack_dual(product(forward_ad.make_dual(weights, step))).tangent, expected)
    assert_matches(torch.vmap(product)(torch.stack([weights, step]))[1], product(step))


def test_wrapped_scales_and_degrees_are_refused():
    with pytest.raises(TypeError, match="degrees must be a plain tensor"):
        ff.Graph(EDGES, 3, degrees=Wrapped(torch.ones(3)))
    with pytest.raises(TypeError, match="source_scale must be a plain tensor"):
        ff.Graph(EDGES, 3).with_scales(torch.ones(3), Wrapped(torch.ones(3)))


def test_scales_are_copied():
    scale = torch.ones(3, dtype=torch.float64)
    graph = ff.Graph(EDGES, 3, self_loops=False).with_scales(scale, scale)
    scale.zero_()
    assert ff.row_sums(graph).tolist() == [1, 1, 1]


@pytest.mark.parametrize("dtype", [torch.int16, torch.int8, torch.uint8])
def test_narrow_integers_are_read_like_wide_ones(dtype):
    edge_index, x = random_edges(120, 500)[0], torch.randn(300, 4)
    assert torch.equal(ff.Graph(edge_index.to(dtype), 300).edge_index, ff.Graph(edge_index, 300).edge_index)
    for model in (ff.FAGCN(4, 4, 2).eval(), ff.SATA(4, 4, 2).eval()):
        assert torch.equal(model(x, edge_index.to(dtype)), model(x, edge_index))
    assert (
        len({ff.NeighborSampler(edges, 300).num_edges for edges in (edge_index, edge_index.to(dtype))}) == 1
    )


def test_it_moves_with_the_data_object_that_holds_it():
    from torch_geometric.data import Data

    data = Data(graph=ff.Graph(EDGES, 3), words=ff.SparseFeatures(torch.eye(3).to_sparse()))
    assert data.graph.cpu() is data.graph
    moved = data.to("meta", non_blocking=True)
    assert moved.graph.device.type == moved.words.device.type == "meta"


@pytest.mark.gpu
def test_it_follows_the_data_object_to_a_gpu_and_back():
    from torch_geometric.data import Data

    data = Data(graph=ff.Graph(EDGES, 3))
    assert data.cuda().graph.device.type == "cuda" and data.cpu().graph.device.type == "cpu"


@pytest.mark.parametrize("weighting", ["none", "fixed", "trained"])
@pytest.mark.parametrize("normalize", [True, False, "mean"])
@pytest.mark.parametrize(("sources", "targets"), [(4, 9), (9, 4), (6, 6)])
def test_bipartite_weights(device, sources, targets, normalize, weighting):
    edge_index = random_edges(sources - 1, 20, targets=targets - 1)[0]  # which leaves a node of degree 0
    given = torch.ones(20).double() if weighting == "none" else torch.rand(20).double() + 0.1
    j, i = edge_index
    ins, outs = i.bincount(given)[i], j.bincount(given)[j]
    expected = given / {True: (ins * outs).sqrt(), False: 1, "mean": ins}[normalize]

    def product(weights):
        graph = ff.Graph.bipartite(edge_index.to(device), sources, targets, weights, normalize)
        assert torch.equal(graph.edge_index.cpu(), edge_index) and graph.num_targets == targets
        return ff.spmm(torch.eye(sources, dtype=torch.float64, device=device), graph)

    weights = None if weighting == "none" else given.to(device).requires_grad_(weighting == "trained")
    matrix = torch.zeros(targets, sources).double().index_put((i, j), expected.detach(), accumulate=True)
    assert_matches(product(weights), matrix)
    if weighting == "trained":
        assert_right_gradient(product, weights)


def test_mean_weights_sum_to_one_and_follow_given_degrees():
    edge_index, nodes = AWKWARD["isolated nodes"]
    weights = torch.rand(edge_index.shape[1], requires_grad=True)
    assert_matches(ff.row_sums(ff.Graph(edge_index, nodes, weights, normalize="mean")), torch.ones(nodes))
    graph = ff.Graph.undirected(edge_index, nodes, normalize="mean")
    assert_matches(ff.row_sums(graph), (graph.incoming.offsets.diff() > 0).float())
    with pytest.raises(ValueError, match="other conventions"):
        ff.FAGCN(2, 2, 2)(torch.ones(nodes, 2), graph)
    graph = ff.Graph(EDGES, 3, None, False, "mean", degrees=torch.tensor([1, 4, 0]))
    assert graph.edge_weight.tolist() == [0.25, 0, 1]


def test_ops_that_need_the_targets_features_refuse_a_bipartite_graph():
    graph, x = ff.Graph.bipartite(EDGES, 3, 3).with_weights(torch.ones(3)), torch.ones(3, 2)
    for call in (
        lambda: ff.fa_aggregate(x, graph, x[:2]),
        lambda: ff.frequency_filter(x, graph, 0.1),
        lambda: ff.gram_residual_loss(x, graph),
        lambda: ff.FAConv(2, normalize=False)(x, x, graph),
    ):
        with pytest.raises(ValueError, match="bipartite"):
            call()
    with pytest.raises(IndexError, match=r"edge_index\[1\] holds 2, .* 2 targets"):
        ff.Graph.bipartite(EDGES, 3, 2)
