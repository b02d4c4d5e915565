import copy
import errno
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastfagcn as ff
from fastfagcn.sampling import layerwise, scratch
from tests.graphs import AWKWARD, edge_lists, random_edges, star
from tests.tolerance import assert_matches


def whole_graph_logits(model, x, edge_index):
    return copy.deepcopy(model).to("cpu", torch.float64).eval()(x.double(), edge_index)


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("block_values", [64, layerwise.BLOCK_VALUES])
def test_logits_are_the_whole_graphs(name, block_values, device, monkeypatch):
    monkeypatch.setattr(layerwise, "BLOCK_VALUES", block_values)
    edge_index, nodes = AWKWARD[name]
    model, x = ff.FAGCN(5, 8, 3).to(device), torch.randn(nodes, 5)
    logits = ff.layerwise_logits(model, x, ff.NeighborSampler(edge_index, nodes))
    assert_matches(logits, whole_graph_logits(model, x, edge_index))
    assert model.training and logits.is_cpu and not logits.requires_grad


@settings(max_examples=40)
@given(edge_lists(60, 80), st.integers(1, 3), st.sampled_from([None, 1, 7]), st.data())
def test_any_nodes_need_only_their_surroundings(graph, layers, batch_size, data):
    edge_index, count = graph
    nodes = torch.tensor(data.draw(st.lists(st.integers(0, count - 1), max_size=5)), dtype=torch.long)
    model, x = ff.FAGCN(5, 8, 3, layers).double(), torch.randn(count, 5, dtype=torch.float64)
    with pytest.MonkeyPatch.context() as patch:  # a row that was never computed would show
        patch.setattr(layerwise, "scratch_tensor", lambda *how: scratch.scratch_tensor(*how).fill_(torch.nan))
        logits = ff.layerwise_logits(model, x, ff.NeighborSampler(*graph), nodes, batch_size=batch_size)
    assert_matches(logits, whole_graph_logits(model, x, edge_index)[nodes])


def test_blocks_are_bounded_even_at_a_hub(monkeypatch):
    monkeypatch.setattr(layerwise, "BLOCK_VALUES", 32 * 50)
    model, graphs, embedded = ff.FAGCN(4, 32, 2), [], []
    propagate, embed = ff.FAGCN.propagate, model.embed
    monkeypatch.setattr(ff.FAGCN, "propagate", lambda *given: graphs.append(given[-1]) or propagate(*given))
    model.embed = lambda x: embedded.append(len(x)) or embed(x)
    edge_index = torch.cat([star(999)[0], random_edges(1000, 3000)[0]], 1)
    ff.layerwise_logits(model, torch.randn(1000, 4), ff.NeighborSampler(edge_index, 1000), batch_size=5)
    assert max(graph.num_nodes for graph in graphs) <= 100
    assert max(graph.num_targets for graph in graphs) == max(embedded) == 5


def test_autocast_keeps_the_hidden_rows_in_16_bits(device):
    edge_index, nodes = random_edges(50, 200)
    model, x = ff.FAGCN(5, 8, 3).to(device), torch.randn(nodes, 5)
    with torch.autocast(device, torch.bfloat16):
        logits = ff.layerwise_logits(model, x, ff.NeighborSampler(edge_index, nodes))
    assert logits.dtype is torch.bfloat16
    assert_matches(logits, whole_graph_logits(model, x, edge_index))


@pytest.fixture
def little_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(scratch, "spare_bytes", lambda: 1)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def test_temporary_files_give_the_same_logits_and_leave_nothing(request, tmp_path):
    edge_index, nodes = random_edges(50, 200)
    model, x = ff.FAGCN(5, 8, 3), torch.randn(nodes, 5)
    in_memory = ff.layerwise_logits(model, x, ff.NeighborSampler(edge_index, nodes))
    request.getfixturevalue("little_memory")
    mapped = ff.layerwise_logits(model, x, ff.NeighborSampler(edge_index, nodes))
    assert torch.equal(mapped, in_memory)
    assert not mapped.untyped_storage().resizable() and not any(tmp_path.iterdir())


def test_a_full_disk_is_reported(little_memory, monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    with pytest.raises(OSError, match="set TMPDIR") as caught:
        ff.NeighborSampler(*star(9))
    assert caught.value.filename == str(tmp_path)


def test_a_frozen_submodule_stays_in_evaluation_mode():
    model = ff.FAGCN(5, 8, 3)
    model.encoder.eval()
    ff.layerwise_logits(model, torch.randn(4, 5), ff.NeighborSampler(*star(3)))
    assert model.decoder.training and not model.encoder.training


def test_bad_arguments_are_refused():
    model, x, sampler = ff.FAGCN(5, 8, 3), torch.randn(4, 5), ff.NeighborSampler(*star(3))
    with pytest.raises(TypeError, match="sampler must be a NeighborSampler, got Graph"):
        ff.layerwise_logits(model, x, model.prepare(*star(3)))
    with pytest.raises(ValueError, match=r"x must have shape \(n, 5\)"):
        ff.layerwise_logits(model, x[:, :3], sampler)
    with pytest.raises(IndexError, match="nodes holds 4"):
        ff.layerwise_logits(model, x, sampler, torch.tensor([4]))
    with pytest.raises(ValueError, match="batch_size"):
        ff.layerwise_logits(model, x, sampler, batch_size=0)
    assert model.training
