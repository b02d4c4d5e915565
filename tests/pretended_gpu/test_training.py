"""What only the pretended GPU can tell about training: its replays, waits, sums, context and memory."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy import sparse

import fastfagcn as ff
from fastfagcn.data.generate import heterophilous_dataset, two_class_dataset
from fastfagcn.kernels import backends
from fastfagcn.training.models import BUILT_IN
from tests.graphs import with_hubs

pytestmark = pytest.mark.gpu

WORDS = 400


def with_words(data):
    """The data with sparse features. Every node has the first word, which makes its column a hub."""
    x = np.random.default_rng(0).random((data.num_nodes, WORDS)) < 0.05
    x[:, 0] = True
    return replace(data, x=sparse.csr_array(x.astype(np.float32)))


def with_weights(data):
    return replace(data, edge_weight=np.random.default_rng(0).random(data.num_edges, np.float32) + 0.5)


@pytest.mark.parametrize(
    "model, precision",
    [*((model, "float32") for model in [*BUILT_IN, "auto"]), ("residual", "float16"), ("gat", "bfloat16")],
)
def test_a_replayed_run_equals_the_eager_one_and_predicts_and_explains(gpu, model, precision, tmp_path):
    data = two_class_dataset(0.1) if model == "auto" else heterophilous_dataset(120)
    data = replace(data, edge_index=data.edge_index[:, 1:])  # so that "auto" tries the directed model too
    options = {"model": model, "precision": precision, "epochs": 6}
    eager = ff.train(data, capture=False, **options)
    assert not gpu.replays
    replayed = ff.train(data, out=tmp_path, **options)
    assert gpu.replays and replayed.device == "cuda:0" and replayed.runs == eager.runs
    on_gpu, on_cpu = (ff.predict(tmp_path, data, device=name).filter(like="p_") for name in ("cuda", "cpu"))
    assert len(on_gpu) == data.num_nodes and np.allclose(on_gpu, on_cpu, rtol=0, atol=1e-5)
    on_gpu, on_cpu = (ff.explain(tmp_path, data, device=name) for name in ("cuda", "cpu"))
    assert len(on_gpu.history) == 6 and on_gpu.summary() == pytest.approx(on_cpu.summary(), abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        *({"model": model} for model in BUILT_IN),
        {"model": "sata", "pairs_per_node": 3000},
        {"directed": True},
        {"directed": True, "batch_size": 1000, "layers": 2},
        {"model": "residual", "batch_size": 1000, "fanout": (-1, -1), "layers": 2},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_no_model_adds_by_atomics(gpu, options):
    """There are so many nodes that CUDA's `embedding` would use them."""
    ff.train(with_weights(heterophilous_dataset(3500)), epochs=3, hidden=8, **options)
    assert gpu.waits and gpu.unordered_sums == []


@pytest.mark.parametrize(
    "options", [{"model": "auto"}, {"model": "residual", "batch_size": 30, "precision": "float16"}]
)
def test_work_on_the_cpu_opens_no_cuda_context(gpu, options, tmp_path):
    data = heterophilous_dataset(120)
    ff.train(data, epochs=2, device="cpu", out=tmp_path, **options)
    ff.predict(tmp_path, data, device="cpu")
    assert gpu.context_opener is None


def test_sparse_features_are_tuned_before_the_capture(gpu, monkeypatch):
    kernels, captured = backends.KERNELS["cuda"], []

    def aggregate(executor, call):
        if torch.cuda.is_current_stream_capturing():
            captured.append(call.walk.adjacency)
        kernels.aggregate(executor, call)

    monkeypatch.setitem(backends.KERNELS, "cuda", Mock(wraps=kernels, aggregate=aggregate))
    ff.train(with_words(heterophilous_dataset(600)), model="fagcn", epochs=4)
    assert {side.ordered for side in captured if WORDS in (side.rows, side.columns)} == {True}


@pytest.mark.parametrize("change", [replace, with_words, with_weights], ids=["dense", "sparse", "weighted"])
@pytest.mark.parametrize("model", ["fagcn", "residual", "directed", "gcn", "gat"])
def test_a_mini_batch_step_waits_at_most_three_times(gpu, model, change):
    options = {"directed": True} if model == "directed" else {"model": model}
    data = change(heterophilous_dataset(200))  # of which 120 are for training

    def waits_in(steps):
        gpu.reset()
        ff.train(data, epochs=1, layers=2, batch_size=120 // steps, **options)
        return len(gpu.waits)

    # The trainings differ only in their batches. The residual model reads each twice, to settle its norms.
    few, many = waits_in(2), waits_in(12)
    assert (many - few) / 10 <= 3, gpu.waits


def test_the_loader_waits_only_for_the_batch_before(gpu):
    edge_index, nodes = with_hubs()
    sampler, x, y = ff.NeighborSampler(edge_index, nodes), torch.randn(nodes, 4), torch.arange(nodes)
    loader = ff.NeighborLoader(sampler, x, y, batch_size=nodes // 3, fanout=[-1, -1], device="cuda")
    seen = [(batch, batch.of_nodes(y), batch.of_seeds(y)) for batch in loader]
    assert [wait.split()[0] for wait in gpu.waits] == ["Event.synchronize"] * (len(loader) - 1)
    assert any(graph.incoming.num_hubs for batch, *_ in seen for graph in batch.graphs)
    for batch, of_nodes, of_seeds in seen:
        assert of_nodes.equal(batch.nodes) and of_seeds.equal(batch.seeds)
        assert batch.x.equal(batch.of_nodes(x)) and batch.x.equal(batch.of_nodes(x.cuda()))


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_the_runtimes_and_the_libraries_failed_allocations_get_advice(gpu, monkeypatch, message):
    monkeypatch.setattr(ff.FAGCN, "classify", Mock(side_effect=RuntimeError(message)))
    with pytest.raises(MemoryError, match=r"out of memory on cuda:0.*--recompute"):
        ff.train(heterophilous_dataset(120), model="fagcn", epochs=1)


def test_only_free_memory_and_torchs_cache_count_as_room(gpu, monkeypatch):
    data = heterophilous_dataset(120)
    needed = ff.info(data, model="fagcn")["training_bytes"]
    assert len(ff.train(data, epochs=1).choice.candidates) > 1
    gpu.free_bytes = needed
    assert len(ff.train(data, epochs=1).choice.candidates) == 1
    gpu.free_bytes = needed // 2
    with pytest.raises(MemoryError, match=r"of free memory.*the rest is in use"):
        ff.train(data, model="fagcn", epochs=1)
    gpu.cached_bytes = needed // 2
    assert ff.train(data, model="fagcn", epochs=1).runs[0].epochs == 1
    monkeypatch.setattr(
        torch.cuda, "mem_get_info", Mock(side_effect=RuntimeError("CUDA error: out of memory"))
    )
    with pytest.raises(MemoryError, match="the rest is in use"):
        ff.train(data, model="fagcn", epochs=1)
