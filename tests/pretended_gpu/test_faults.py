"""The pretended GPU catches faults that the CPU forgives. Most are planted in a model, which then trains."""

import itertools

import pytest
import torch

import fastfagcn as ff
from fastfagcn.data.generate import heterophilous_dataset
from tests.graphs import random_edges

pytestmark = pytest.mark.gpu


@pytest.fixture
def train_with(gpu, monkeypatch):
    """Trains FAGCN with `fault(h)` on its last hidden rows, and returns the history."""
    classify = ff.FAGCN.classify

    def train(fault, device="cuda", **options):
        monkeypatch.setattr(ff.FAGCN, "classify", lambda model, h: classify(model, fault(h)))
        result = ff.train(heterophilous_dataset(120), model="fagcn", epochs=6, device=device, **options)
        return result.runs[0].history

    return train


@pytest.mark.parametrize(
    "fault, message",
    [
        (lambda h: h + torch.zeros(h.shape[1]), "same device"),
        (lambda h: h * torch.ones(len(h))[torch.arange(len(h), device=h.device), None], "same device"),
        (lambda h: h + torch.randn(1, generator=torch.Generator(), device=h.device), "generator"),
        (lambda h: h / float(h.detach().numpy().max()), "to numpy"),
    ],
    ids=["an operand", "an indexed tensor", "a generator", "NumPy"],
)
def test_mixed_devices_fail(train_with, fault, message):
    train_with(fault, "cpu")
    with pytest.raises((RuntimeError, TypeError), match=message):
        train_with(fault, capture=False)


@pytest.mark.parametrize(
    "fault",
    [
        lambda h: h / h.max().item(),
        lambda h: h if h.isfinite().all() else h.nan_to_num(),
        lambda h: h - h[h > 0].mean(),
        lambda h: h * torch.tensor([2.0], device=h.device),
        lambda h: h[list(range(len(h)))],
        lambda h: h.cpu().to(h.device),
    ],
    ids=["item", "a branch", "a mask", "a constant", "indices on the host", "there and back"],
)
def test_a_wait_fails_only_during_a_capture(train_with, fault):
    train_with(fault, capture=False)
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        train_with(fault)


def counting():
    calls = itertools.count()
    return lambda h: h * (1 + next(calls) / 10)


@pytest.mark.parametrize(
    "new_fault, is_frozen",
    [
        (counting, True),
        (lambda: lambda h: h * torch.rand(()), True),
        (lambda: lambda h: h * torch.rand((), device=h.device), False),
    ],
    ids=["a counter in Python", "a draw on the host", "a draw on the GPU"],
)
def test_a_replay_leaves_out_what_the_host_did(train_with, new_fault, is_frozen):
    assert (train_with(new_fault()) != train_with(new_fault(), capture=False)) == is_frozen


def test_a_sum_by_atomics_is_noted(train_with, gpu):
    train_with(lambda h: h.index_select(0, torch.arange(len(h), device=h.device).flip(0)))
    assert not gpu.unordered_sums
    train_with(lambda h: h.index_select(0, torch.arange(len(h), device=h.device) // 3))
    assert "index_add" in gpu.unordered_sums[0]


@pytest.mark.parametrize(
    "opener",
    [lambda: torch.cuda.current_stream(), lambda: torch.empty(1).pin_memory(), lambda: torch.empty(1).cuda()],
    ids=["a stream", "pinned memory", "a tensor"],
)
def test_a_context_that_is_opened_in_training_on_the_cpu_is_noted(train_with, gpu, opener):
    train_with(lambda h: (opener(), h)[1], "cpu")
    assert "fastfagcn/nn/" in gpu.context_opener


def test_a_capture_does_no_work_and_a_replay_fails_on_freed_memory(gpu):
    total, step = torch.zeros(2, device="cuda"), torch.ones(2, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        doubled = 2 * total.add_(step)
    assert total.tolist() == [0, 0] and doubled.isnan().all()
    graph.replay()
    graph.replay()
    assert total.tolist() == [2, 2] and doubled.tolist() == [4, 4]
    del step
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


def test_native_code_fails_on_the_other_sides_memory(gpu):
    graph, x = ff.Graph(*random_edges(5, 9)), torch.ones(5, 2, device="cuda")
    moved = graph.to("cuda")
    moved.incoming.neighbors.data = graph.incoming.neighbors
    with pytest.raises(RuntimeError, match="the host's memory"):
        ff.spmm(x, moved)
    with pytest.raises(RuntimeError, match="the GPU's memory"):
        ff._native.relabel(x.int()[0], torch.zeros(4, dtype=torch.int32), 0)


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_only_a_non_blocking_copy_of_pinned_memory_does_not_wait(gpu, pinned, non_blocking):
    on_host = torch.ones(3, pin_memory=pinned)
    on_gpu = on_host.to("cuda", non_blocking=non_blocking)
    on_gpu.copy_(on_host, non_blocking=non_blocking)
    torch.empty(3, pin_memory=pinned).copy_(on_gpu, non_blocking=non_blocking)
    assert len(gpu.waits) == (0 if pinned and non_blocking else 3)


def test_pinned_memory_is_not_the_hosts_until_its_copy_has_ended(gpu):
    source, copied = torch.ones(3, pin_memory=True), torch.cuda.Event()
    fetched = source.cuda(non_blocking=True).to("cpu", non_blocking=True)
    copied.record()
    source.cuda(non_blocking=True)
    assert fetched.isnan().all()
    copied.synchronize()
    assert fetched.tolist() == [1, 1, 1]
    source.zero_()
    with pytest.raises(RuntimeError, match="pinned memory was changed"):
        torch.cuda.synchronize()
