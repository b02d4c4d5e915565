"""The public pieces in real processes, against the float64 reference on the whole graph."""

import os
import re
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fastfagcn as ff
from fastfagcn.data.generate import community_edges
from fastfagcn.reference import sparse as reference
from tests.graphs import AWKWARD, random_edges, star
from tests.tolerance import assert_matches

GRAPHS = {**AWKWARD, "fewer nodes than ranks": (torch.zeros(2, 1, dtype=torch.long), 1), "star": star(30)}


def two_layers(h, graph, gate, extend=lambda h: h):
    h = ff.fa_aggregate(extend(h), graph, gate, x0=h, eps=0.3)
    return ff.spmm(extend(h), graph)


def check_layers(name, part, whole):
    x, weights = torch.randn(2, whole.num_nodes, 5, dtype=torch.float64)
    gate = torch.randn(2, 5, dtype=torch.float64)
    edges = whole.edge_index, whole.weights(torch.float64), whole.num_nodes
    hidden = reference.fa_aggregate(x.requires_grad_(), *edges, gate.requires_grad_(), x0=x, eps=0.3)
    expected = reference.spmm(hidden, *edges)
    expected_x, expected_gate = torch.autograd.grad(expected, (x, gate), weights)

    device = part.graph.device
    own = x[part.nodes].to(device)
    out = two_layers(own, part.graph, gate.to(device), part.exchange)
    grad_x, grad_gate = torch.autograd.grad(out, (own, gate), weights[part.nodes].to(device))
    assert_matches(part.collect(out), expected, name=name)
    assert_matches(part.collect(grad_x), expected_x, name=f"{name}: grad x")
    assert_matches(part.peers.sum(grad_gate.to(device)), expected_gate, name=f"{name}: grad gate")


def check_conventions(device):
    for name, graph in GRAPHS.items():
        check_layers(name, ff.GraphPart.undirected(*graph, device=device), ff.Graph.undirected(*graph))
        for options in ({}, {"self_loops": False}, {"normalize": False}):
            check_layers(name, ff.GraphPart(*graph, device=device, **options), ff.Graph(*graph, **options))
    edge_index, nodes = random_edges(300, 1000)  # The product of two ids overflows int16.
    for build, whole in ((ff.GraphPart, ff.Graph), (ff.GraphPart.undirected, ff.Graph.undirected)):
        check_layers("int16", build(edge_index.short(), nodes, device=device), whole(edge_index, nodes))
    graph = community_edges(20_000, 200_000, community_size=100, directed=True, dtype=torch.int32), 20_000
    part = ff.GraphPart(*graph, device=device)
    assert (part.nodes.diff() < 0).any(), "the communities should have reordered the nodes"
    check_layers("communities", part, ff.Graph(*graph))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_parts_give_the_whole_graphs_values_and_gradients(on_ranks, ranks):
    on_ranks(ranks, check_conventions, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("backend, ranks", [("nccl", 1), ("gloo", 2)])
def test_parts_on_one_gpu(on_ranks, backend, ranks):
    on_ranks(ranks, check_conventions, "cuda:0", backend=backend)


def check_model():
    edge_index, nodes = random_edges(50, 200)
    x, weights = torch.randn(nodes, 6, dtype=torch.float64), torch.randn(nodes, 3, dtype=torch.float64)
    part = ff.GraphPart.undirected(edge_index, nodes)
    for recompute, frozen in [(False, False), (True, False), (False, True)]:
        torch.manual_seed(0)
        whole = ff.FAGCN(6, 8, 3, num_layers=3, dropout=0.0).double()
        expected = whole(x, edge_index)
        (2 * expected).backward(weights)

        torch.manual_seed(dist.get_rank())  # all must end up with the weights of rank 0
        model = ff.FAGCN(6, 8, 3, num_layers=3, dropout=0.0, recompute=recompute).double()
        model.encoder.requires_grad_(not frozen)
        parallel = ff.PartitionedModel(model, part)
        for _ in range(2):  # gradients accumulate, and are summed over the ranks once each
            logits = parallel(x[part.nodes])
            logits.backward(weights[part.nodes])
        assert_matches(part.collect(logits), expected)
        for (name, weight), known in zip(model.named_parameters(), whole.parameters(), strict=True):
            if weight.requires_grad:
                assert_matches(weight.grad, known.grad, name=name)
            else:
                assert weight.grad is None


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_model_matches_one_process(on_ranks, ranks):
    on_ranks(ranks, check_model)


def check_recomputation():
    for graph in (random_edges(50, 200), GRAPHS["fewer nodes than ranks"]):
        part, model = ff.GraphPart.undirected(*graph), ff.FAGCN(6, 8, 3, num_layers=3)
        parallel, x = ff.PartitionedModel(model, part), torch.randn(len(part.nodes), 6)
        extended, gradients = [], []

        def watched(h, exchange=part.exchange, extended=extended):
            extended.append(weakref.ref((rows := exchange(h)).untyped_storage()))
            return rows

        part.exchange = watched
        for model.recompute in (False, True):
            torch.manual_seed(dist.get_rank())
            loss = parallel(x).square().sum()
            # gloo's thread lets go of a message a moment after the call has returned.
            deadline = time.monotonic() + 10 * model.recompute
            while any(storage() is not None for storage in extended) and time.monotonic() < deadline:
                time.sleep(0.001)
            assert [storage() is None for storage in extended] == 3 * [model.recompute]
            gradients.append(torch.autograd.grad(loss, list(model.parameters())))
            extended.clear()
        assert all(map(torch.equal, *gradients))


def test_recomputation_keeps_no_boundary_rows_and_the_same_dropout(on_ranks):
    on_ranks(2, check_recomputation)


def check_traffic():
    path = torch.stack([torch.arange(29), torch.arange(1, 30)])
    row_bytes, rank = 8 * 4, dist.get_rank()
    for part, boundary, forward_rows in [
        (ff.GraphPart.undirected(path, 30), [1, 2, 1], [1, 2, 1]),
        (ff.GraphPart(path, 30), [0, 1, 1], [1, 1, 0]),
    ]:
        assert part.graph.num_nodes - part.graph.num_targets == boundary[rank]
        extended = part.exchange(torch.ones(len(part.nodes), 8, requires_grad=True))
        assert part.bytes_sent == forward_rows[rank] * row_bytes
        extended.sum().backward()
        assert part.bytes_sent == (forward_rows[rank] + boundary[rank]) * row_bytes


def test_only_boundary_rows_travel(on_ranks):
    on_ranks(3, check_traffic)


def check_subgroup():
    group, graph = dist.new_group([1, 2]), AWKWARD["directed"]
    if dist.get_rank():
        check_layers("subgroup", ff.GraphPart(*graph, group=group), ff.Graph(*graph))
    else:
        with pytest.raises(ValueError, match="group does not include this rank"):
            ff.GraphPart(*graph, device="cpu", group=group)


def test_a_group_of_some_ranks(on_ranks):
    on_ranks(3, check_subgroup)


def check_refusals():
    edge_index, nodes = random_edges(20, 60)
    with pytest.raises(ValueError, match="rank 1 has another edge_index"):
        ff.GraphPart(edge_index.chunk(2, 1)[dist.get_rank()], nodes)
    with pytest.raises(ValueError, match="rank 1 has another edge_index, edge_weight"):
        ff.GraphPart(edge_index, nodes, torch.full((60,), 1.0 + dist.get_rank()))
    with pytest.raises(ValueError, match=r"edge_index holds 1\d, outside 0 to 9"):
        ff.GraphPart(edge_index, 10)
    with pytest.raises(ValueError, match="num_nodes must be at most"):
        ff.GraphPart(edge_index, 2**31)
    with pytest.raises(TypeError, match="edge_index must be int64, int32"):
        ff.GraphPart(edge_index.float(), nodes)

    part, model, x = ff.GraphPart.undirected(edge_index, nodes), ff.FAGCN(4, 8, 2), torch.randn(nodes, 4)
    with pytest.raises(ValueError, match="h must have shape"):
        part.exchange(x)
    with pytest.raises(ValueError, match="rows has shape"):
        part.collect(x)
    with pytest.raises(ValueError, match=r"pass x\[part.nodes\]"):
        ff.PartitionedModel(model, part)(x)
    with pytest.raises(ValueError, match="other conventions"):
        model(x[part.nodes], part.graph)
    with pytest.raises(ValueError, match="make it with self_loops=False, normalize=True"):
        ff.PartitionedModel(model, ff.GraphPart(edge_index, nodes))
    with pytest.raises(TypeError, match=r"must be a module with embed, .* got SATA"):
        ff.PartitionedModel(ff.SATA(4, 8, 2), part)


def test_bad_input_is_refused_on_every_rank(on_ranks):
    on_ranks(2, check_refusals)


def test_a_part_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ff.GraphPart(*random_edges(5, 5))


def check_lost_rank():
    part = ff.GraphPart.undirected(*random_edges(20, 60))
    if dist.get_rank() == 1:
        os._exit(0)
    with pytest.raises(ConnectionError, match="one of them may have stopped"):
        part.exchange(torch.ones(len(part.nodes), 4))


def test_a_lost_rank_is_an_error_even_with_no_launcher_to_notice(on_ranks):
    on_ranks(2, check_lost_rank)


def check_example(code):
    with pytest.MonkeyPatch.context() as patch:  # the group is joined already
        for name in ("init_process_group", "destroy_process_group"):
            patch.setattr(dist, name, lambda *arguments: None)
        exec(code, names := {})
    assert (names["logits"].argmax(1).numpy() == names["data"].y)[1000:].mean() > 0.5


def test_the_manuals_loop_learns(on_ranks):
    page = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text(encoding="utf-8")
    on_ranks(2, check_example, re.search(r"```py\n(.*?)```", page, re.DOTALL)[1])
