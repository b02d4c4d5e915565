import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import sparse
from torch_geometric.data import Data

import fastfagcn as ff
from fastfagcn.sampling import feature_rows
from fastfagcn.sampling.loader import prefetched
from tests.graphs import random_edges
from tests.tolerance import assert_matches

EDGES, NODES = random_edges(60, 300)
X = torch.rand(NODES, 30, generator=torch.Generator().manual_seed(0)).sub(0.9).relu()


def loader_of(x=X, nodes=None, **options):
    nodes = torch.arange(10, 35) if nodes is None else nodes
    options = {"batch_size": 10, "fanout": [3, 2], **options}
    return ff.NeighborLoader(ff.NeighborSampler(EDGES, NODES), x, nodes, **options)


def test_an_epoch_has_each_node_once_in_a_new_order(device):
    loader = loader_of(device=device)
    epochs = [list(loader) for _ in range(2)]
    orders = [torch.cat([batch.seeds for batch in epoch]).tolist() for epoch in epochs]
    assert len(loader) == 3 and [len(batch.seeds) for batch in epochs[0]] == [10, 10, 5]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(10, 35)) and orders[0] != orders[1]
    for batch in epochs[0]:
        assert torch.equal(batch.x, X.to(device)[batch.nodes])
        assert {graph.device.type for graph in batch.graphs} == {device}


def test_without_shuffling_features_or_nodes():
    (batch,) = loader_of(None, torch.arange(NODES) < 4, shuffle=False)
    assert batch.seeds.tolist() == [0, 1, 2, 3] and batch.x is None
    assert list(loader_of(nodes=torch.arange(0))) == []


def test_prefetching_changes_nothing():
    def epoch(prefetch):
        torch.manual_seed(3)
        return [(batch.nodes.tolist(), torch.rand(1).item()) for batch in loader_of(prefetch=prefetch)]

    assert epoch(0) == epoch(1) == epoch(5)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("form", ["array", "columns", "mapped", "scipy", "scipy matrix", "coo", "csr"])
def test_every_form_of_features_gives_the_same_logits(form, tmp_path, device):
    np.save(tmp_path / "x.npy", X.numpy())
    x = {
        "array": X.numpy,
        "columns": lambda: np.asfortranarray(X.numpy()),
        "mapped": lambda: np.load(tmp_path / "x.npy", mmap_mode="r"),
        "scipy": lambda: sparse.csr_array(X.numpy()),
        "scipy matrix": lambda: sparse.coo_matrix(X.double().numpy()),
        "coo": X.to_sparse,
        "csr": X.to_sparse_csr,
    }[form]()
    net = ff.SampledModel(ff.FAGCN(30, 8, 3)).to(device).eval()
    for batch in loader_of(x, device=device):
        assert_matches(net(batch), net(batch, X.to(device)[batch.nodes]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sparse_features_of_16_bits_arrive_as_float32(dtype):
    x = torch.randn(NODES, 4).to(dtype)
    batch = next(iter(loader_of(x.to_sparse())))
    torch.testing.assert_close(batch.x, x[batch.nodes].float(), rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_file_beyond_memory_is_not_read_ahead_during_an_epoch(tmp_path, monkeypatch):
    def is_marked_random():
        mapping = Path("/proc/self/smaps").read_text().partition(str(tmp_path / "x.npy"))[2]
        return "rr" in re.search("VmFlags:(.*)", mapping)[1].split()

    np.save(tmp_path / "x.npy", X.numpy())
    loader = loader_of(np.load(tmp_path / "x.npy", mmap_mode="r"))
    assert not any(is_marked_random() for _ in loader)
    monkeypatch.setattr(feature_rows, "machine_memory", lambda: 100)
    assert [is_marked_random() for _ in loader] == [True] * 3
    assert not is_marked_random()


def test_jobs_run_ahead_but_only_so_far():
    started = [threading.Event() for _ in range(9)]
    results = prefetched((event.set for event in started), 2)
    next(results)
    assert started[2].wait(60) and not started[3].is_set()
    results.close()
    assert not any(thread.name.startswith("fastfagcn") for thread in threading.enumerate())


def test_a_jobs_error_reaches_the_caller():
    results = prefetched([lambda: 1, lambda: 1 / 0, lambda: 3], 2)
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"x": X[1:]}, ValueError, r"x must have shape \(60, F\)"),
        ({"x": sparse.csr_array(X[1:].numpy())}, ValueError, r"x must have shape \(60, F\)"),
        ({"x": X.to_sparse(1)}, ValueError, "a sparse x must have two dimensions"),
        ({"x": X[..., None].to_sparse()}, ValueError, "a sparse x must have two dimensions"),
        ({"x": X.long()}, TypeError, "x must be float32"),
        ({"x": X.tolist()}, TypeError, "x must be a tensor"),
        ({"x": X.clone().requires_grad_()}, ValueError, "need no gradient"),
        ({"nodes": torch.tensor([60])}, IndexError, "nodes holds 60"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"prefetch": -1}, ValueError, "prefetch"),
        ({"fanout": [0]}, ValueError, "fanout"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        loader_of(**options)


def test_a_batch_moves_inside_pygs_data(device):
    sampler, x = ff.NeighborSampler(torch.tensor([[0, 1, 2], [1, 2, 3]]), 4), torch.randn(4, 8)
    [batch] = ff.NeighborLoader(sampler, x, torch.arange(4), batch_size=4, fanout=[2])
    moved = Data(sample=batch).to(device, non_blocking=True)
    assert moved.sample is not batch
    assert {part.device.type for part in (moved.sample.nodes, moved.sample.x, *moved.sample.graphs)} == {
        torch.device(device).type
    }
    on_device = moved.sample
    back = moved.cpu().sample
    assert back is not on_device and back.x.equal(x[batch.nodes]) and back.nodes.equal(batch.nodes)
