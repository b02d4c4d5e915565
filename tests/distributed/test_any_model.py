"""Every model, on undirected, directed and weighted graphs, against one process with the whole graph."""

import os
import time
from datetime import timedelta
from itertools import product

import pytest
import torch
import torch.distributed as dist

import fastfagcn as ff
from fastfagcn.distributed import collectives, graph_part, partition
from fastfagcn.sampling import layerwise
from tests.graphs import AWKWARD, random_edges
from tests.ranks import PATIENCE_SECONDS, free_port, launch
from tests.stepped_models import (
    FEATURES,
    FORMS,
    MODELS,
    assert_same_gradients,
    conventions_of,
    make_model,
    sampler_for,
    weights_for,
    whole_graph,
)
from tests.tolerance import assert_matches

GRAPHS = [AWKWARD["directed"], AWKWARD["duplicates and loops"], (torch.tensor([[0], [1]]), 2)]


def check_every_model(device="cpu"):
    layerwise.BLOCK_VALUES, partition._BLOCK_EDGES = 16 * 100, 64
    for name, form, (edge_index, nodes) in product(MODELS, FORMS, GRAPHS):
        torch.manual_seed(0)
        known, x = make_model(name), torch.randn(nodes, FEATURES).double()
        expected = known(x, whole_graph(known, edge_index, nodes, form))
        grad = torch.randn_like(expected)

        torch.manual_seed(dist.get_rank())  # All must end up with the weights and buffers of rank 0.
        model, options = make_model(name).to(device), {"device": device, **conventions_of(known)}
        if form == "undirected":
            part = ff.GraphPart.undirected(edge_index, nodes, **options)
        else:
            part = ff.GraphPart(edge_index, nodes, weights_for(edge_index, form), **options)
        out = ff.PartitionedModel(model, part)(x[part.nodes].to(device))
        assert_matches(part.collect(out), expected, name=f"{name}, {form}")
        sampler = sampler_for(model, edge_index, nodes, form)
        assert_matches(ff.layerwise_logits(model, x, sampler, distributed=True), expected)
        whole = model(x.to(device), whole_graph(model, edge_index, nodes, form).to(device))
        grad = grad.to(device)
        assert_same_gradients(model, (out, grad[part.nodes]), (whole, grad), f"{name}, {form}")


@pytest.mark.parametrize("ranks, device", [(3, "cpu"), pytest.param(2, "cuda:0", marks=pytest.mark.gpu)])
def test_ranks_give_the_outputs_and_gradients_of_one(on_ranks, ranks, device):
    on_ranks(ranks, check_every_model, device)


@pytest.mark.slow
def test_so_do_two_torchrun_agents(tmp_path, loopback):
    """Each stands for a machine with one rank, and runs the end of this file."""
    port, options = free_port(), "--nnodes 2 --nproc-per-node 1 --node-rank"
    with (
        launch(f"{options} 0", port, loopback, tmp_path, __file__) as first,
        launch(f"{options} 1", port, loopback, tmp_path, __file__) as second,
    ):
        for rank, agent in enumerate([first, second]):
            output, errors = agent.communicate(timeout=PATIENCE_SECONDS)
            assert agent.returncode == 0, errors
            assert f"rank {rank} of 2, alone on its machine, agrees" in output


def check_slow_division():
    divide, collectives.HEARTBEAT_SECONDS = partition.EdgeList.partition, 0.1
    partition.EdgeList.partition = lambda *arguments: time.sleep(3) or divide(*arguments)
    dist.barrier()
    part = ff.GraphPart(*random_edges(20, 60), group=dist.new_group(timeout=timedelta(seconds=2)))
    assert part.collect(part.nodes).tolist() == list(range(20))


def test_rank_0_may_work_alone_for_longer_than_the_timeout(on_ranks):
    on_ranks(2, check_slow_division)


@pytest.mark.parametrize(
    "config, of_part, of_numbers",
    [
        ("cpu:gloo,cuda:gloo", "cpu", "cpu"),
        ("cuda:nccl", "cuda", "cuda"),
        ("cpu:gloo,cuda:nccl", "cuda", "cpu"),
    ],
)
def test_devices_follow_the_backends_even_if_none_was_named(config, of_part, of_numbers, monkeypatch):
    class Chosen(Exception):
        pass

    def choose(*_, device):
        raise Chosen(str(device))

    group = {"is_initialized": True, "get_rank": 0, "get_world_size": 2, "get_backend": "undefined"}
    for name, answer in {**group, "get_backend_config": config}.items():
        monkeypatch.setattr(dist, name, lambda *_, answer=answer: answer)
    graph = random_edges(5, 5)
    monkeypatch.setattr(torch, "empty", choose)
    with pytest.raises(Chosen, match=of_part):
        graph_part.GraphPart(*graph)
    with pytest.raises(Chosen, match=of_numbers):
        collectives.Peers(None)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    check_every_model()
    if os.environ["LOCAL_WORLD_SIZE"] == "1":
        print(f"rank {dist.get_rank()} of {dist.get_world_size()}, alone on its machine, agrees")
    dist.destroy_process_group()
