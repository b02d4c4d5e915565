import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastfagcn as ff
from fastfagcn.kernels import recycling
from fastfagcn.kernels.recycling import recycled_tensor
from tests.graphs import random_edges

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _nothing_idle():
    ff.release_memory()


def block_of(mebibytes):
    return recycled_tensor((int(mebibytes * MIB),), torch.uint8)


def idle_bytes():
    return sum(map(len, recycling._idle))


def test_a_result_is_an_ordinary_tensor_whose_memory_comes_back():
    graph, x = ff.Graph(*random_edges(20_000, 1000)), torch.randn(20_000, 64, requires_grad=True)
    out = ff.spmm(x, graph)
    address, expected = out.data_ptr(), out.detach().relu()
    out.relu_().sum().backward()
    assert torch.equal(pickle.loads(pickle.dumps(out.detach())), expected)
    del out
    assert ff.spmm(x, graph).data_ptr() == address
    assert idle_bytes() >= x.nbytes
    ff.release_memory()
    assert idle_bytes() == 0


@pytest.mark.parametrize(
    "keep", [lambda t: t[1:], torch.Tensor.numpy, torch.Tensor.untyped_storage, torch.Tensor.__dlpack__]
)
def test_whatever_can_still_read_a_block_holds_it(keep):
    kept = keep(block_of(4))
    assert idle_bytes() == 0
    del kept
    assert idle_bytes() == 4 * MIB


def test_a_tensor_moved_to_shared_memory_keeps_its_values():
    shared = block_of(4).fill_(1).share_memory_()
    block_of(4).fill_(2)
    assert shared.min() == shared.max() == 1


def test_a_forked_process_has_its_own_copy():
    tensor = block_of(4).fill_(1)
    if not (child := os.fork()):
        tensor.numpy()[0] = 2
        os._exit(0)
    os.waitpid(child, 0)
    assert tensor[0] == 1


def test_live_tensors_never_overlap_and_idle_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(recycling, "spare_bytes", lambda: 50 * MIB)

    @settings(max_examples=40)
    @given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from([4, 4.3, 5, 9, 33, 60])), max_size=25))
    def holds(steps):
        live = {}
        for slot, size in steps:
            live[slot] = block_of(size)
            live[slot][[0, -1]] = slot
            assert all(tensor[[0, -1]].tolist() == [key, key] for key, tensor in live.items())
            assert idle_bytes() <= 50 * MIB

    holds()


def test_growing_sizes_do_not_pile_up():
    for size in range(4, 60):
        block_of(size)
    assert idle_bytes() <= 2 * 60 * MIB


def test_threads_get_blocks_of_their_own():
    def fill_and_check(value):
        return all((block_of(4)[::4096].fill_(value) == value).all() for _ in range(300))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(fill_and_check, range(4)))


def test_too_much_fails_as_in_torch_and_frees_the_idle_blocks():
    block_of(4)
    with pytest.raises(RuntimeError, match="allocate memory"):
        block_of(2**40)
    assert idle_bytes() == 0
