"""Epochs of mini-batches, which threads prepare ahead of the training step."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastfagcn.checks import check_count
from fastfagcn.distributed.collectives import Peers
from fastfagcn.progress import counted
from fastfagcn.sampling.feature_rows import FeatureRows
from fastfagcn.sampling.node_ids import checked_nodes
from fastfagcn.sampling.sampler import (
    MiniBatch,
    NeighborSampler,
    check_sampler,
    checked_fanout,
    draw_seed,
)
from fastfagcn.sampling.scratch import HOST

T = TypeVar("T")


class NeighborLoader:
    """Each iteration is an epoch: a `MiniBatch` for every `batch_size` of the nodes.

    An epoch's order and samples follow from one draw from torch's generator, so `torch.manual_seed` repeats
    them, with any number of threads and any `prefetch`. For PyG's batches, see `fastfagcn.loader`.

    Args:
        sampler: the graph.
        x: (n, F) features on the host: a tensor, a NumPy array, which may be memory-mapped, or a SciPy or
            torch sparse matrix, whose rows become float32. Only the rows of a batch are read. With None,
            batches have no features.
        nodes: the nodes to train on, as ids or as a mask.
        batch_size: seeds in a step. The last step may have fewer.
        fanout: neighbours for each node, from the seeds outwards; -1 takes all.
        shuffle: whether each epoch has a new order.
        device: where the batches arrive. On a GPU they are copied by the current stream, without a wait.
        prefetch: how many batches are prepared ahead, each by a thread. With 0 there are no threads.
        distributed: divide the seeds of each step among the ranks of the default process group. All get the
            same number of batches, some perhaps empty, and together they are one process's batches.

    >>> sampler = NeighborSampler(torch.tensor([[0, 1, 2], [1, 2, 3]]), 4)
    >>> loader = NeighborLoader(sampler, torch.randn(4, 8), torch.arange(4), batch_size=3, fanout=[15, 10])
    >>> [len(batch.seeds) for batch in loader]
    [3, 1]
    """

    def __init__(
        self,
        sampler: NeighborSampler,
        x: Any,
        nodes: Tensor,
        *,
        batch_size: int,
        fanout: Sequence[int],
        shuffle: bool = True,
        device: torch.device | str = "cpu",
        prefetch: int = 2,
        distributed: bool = False,
    ) -> None:
        check_sampler(sampler)
        check_count("batch_size", batch_size, 1)
        check_count("prefetch", prefetch)
        self._sampler, self._fanout = sampler, checked_fanout(fanout)
        self._features = None if x is None else FeatureRows.of(x, sampler.num_nodes)
        self._nodes = checked_nodes("nodes", nodes, sampler.num_nodes)
        self._batch_size, self._shuffle, self._prefetch = int(batch_size), shuffle, prefetch
        self._device = torch.empty(0, device=device).device  # "cuda" becomes the current GPU
        # The ranks share only a seed, which under NCCL must pass through a GPU even if the batches do not.
        self._peers = (
            Peers(None, self._device if self._device.type == "cuda" else None) if distributed else None
        )

    def __len__(self) -> int:
        return -(-len(self._nodes) // self._batch_size)

    def __iter__(self) -> Iterator[MiniBatch]:
        seed, nodes = draw_seed(), self._nodes
        if self._peers is not None:
            seed = int(self._peers.broadcast(torch.tensor(seed, device=self._peers.device)))
        if self._shuffle:
            generator = torch.Generator().manual_seed(seed)
            nodes = nodes[torch.randperm(len(nodes), generator=generator, device=HOST)]
        jobs = (
            partial(self._prepare, nodes[start : start + self._batch_size], seed + step)
            for step, start in enumerate(range(0, len(nodes), self._batch_size))
        )
        return self._deliver(jobs)

    def _deliver(self, jobs: Iterable[Callable[[], MiniBatch]]) -> Iterator[MiniBatch]:
        arrived = torch.cuda.Event() if self._device.type == "cuda" else None
        with nullcontext() if self._features is None else self._features.scattered_reads():
            for batch in counted(prefetched(jobs, self._prefetch), "epoch", "batches", len(self)):
                yield batch.to(self._device) if arrived is None else self._send(batch, arrived)

    def _send(self, batch: MiniBatch, arrived: torch.cuda.Event) -> MiniBatch:
        """Queue the copy to the GPU, once the batch before has `arrived`.

        Each queued batch holds pinned memory, so the host must not run far ahead. The GPU does not idle
        during this wait, since the step on the batch before is still in its queue.
        """
        arrived.synchronize()
        batch = batch.to(self._device, non_blocking=True)
        arrived.record(torch.cuda.current_stream(self._device))
        return batch

    def _prepare(self, seeds: Tensor, seed: int) -> MiniBatch:
        own = seeds if self._peers is None else seeds.tensor_split(self._peers.count)[self._peers.rank]
        batch, x = self._sampler.sample(own, self._fanout, seed=seed), None
        if self._features is not None:
            on_gpu = self._device.type == "cuda"
            # A new thread's current GPU is the first, on which pinning memory would create a context.
            with torch.cuda.device(self._device if on_gpu else -1):
                x = self._features.take(batch.nodes, pinned=on_gpu)
        return replace(batch, x=x, share=len(own) / len(seeds))


def prefetched(jobs: Iterable[Callable[[], T]], ahead: int) -> Iterator[T]:
    """The jobs' results in order, while threads work on the next `ahead` of them."""
    if not ahead:
        yield from (job() for job in jobs)
        return
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(ahead, "fastfagcn-prefetch") as pool:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
