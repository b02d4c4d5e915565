"""Prepared graphs, found again by the contents of the tensors that they were built from.

A write through NumPy changes neither a tensor's address nor its version, so an address only picks
the one entry worth comparing. The comparison itself is exact, against a private copy.
"""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastfagcn.graph.conventions import Conventions
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.native import extension

# A graph up to this size outlives its tensors until the next miss, so that a caller who passes a
# fresh copy of the same edges every time still hits.
_MAX_ORPHAN_BYTES = 256 * 2**20

# The address of the caller's tensor, and the shapes and options that decide which graph is built from it.
Key = tuple[int, Hashable]


class CacheInfo(NamedTuple):
    """Look-ups since the cache was last cleared, and what it holds now."""

    hits: int
    misses: int
    entries: int
    nbytes: int


@dataclass(eq=False)
class CacheEntry:
    """A graph and the private copies of the tensors that describe it."""

    copies: tuple[Tensor, ...]
    graph: Graph
    source: weakref.ref = field(init=False)  # to the storage of the caller's tensor
    serial: int = field(default_factory=itertools.count().__next__)
    measured: int | None = None  # forgotten on a hit, since a graph that is reused gains a visiting order

    @property
    def nbytes(self) -> int:
        if (nbytes := self.measured) is None:
            nbytes = self.measured = self.graph.nbytes + sum(copy.nbytes for copy in self.copies)
        return nbytes


def same_contents(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors have one shape, dtype, device and value. Waits for the GPU."""
    if first.shape != second.shape or first.dtype != second.dtype or first.device != second.device:
        return False
    if type(first) is Tensor and first.is_cpu and first.is_contiguous() and second.is_contiguous():
        threads = torch.get_num_threads()
        return extension.same_bytes(first.data_ptr(), second.data_ptr(), first.nbytes, threads)
    return torch.equal(first, second)


class GraphCache:
    """The most recently used graphs, at most `max_entries` of them and `max_bytes` in all.

    All layers and threads share one instance, `fastfagcn.graph_cache`. Both limits may be assigned
    to, and apply from the next miss. Graphs whose tensors were freed are dropped at that point too,
    and large ones at once, so a stream of mini-batches leaves nothing behind.

    >>> import fastfagcn as ff
    >>> ff.graph_cache.clear()
    >>> conv, x, edge_index = ff.FAConv(4), torch.ones(2, 4), torch.tensor([[0], [1]])
    >>> out = conv(conv(x, x, edge_index), x, edge_index)
    >>> ff.graph_cache.info()[:3]
    (1, 1, 1)
    """

    def __init__(self, max_entries: int = 16, max_bytes: int = 8 * 2**30) -> None:
        self.max_entries = max_entries
        self.max_bytes = max_bytes
        self._entries: dict[Key, CacheEntry] = {}  # least recently used first
        self._hits = self._misses = 0
        self._last_used = -1  # the serial number of the entry that was last put at the end
        self.renew_lock()

    def renew_lock(self) -> None:
        self._lock = threading.RLock()

    def find(
        self,
        tensors: tuple[Tensor, ...],
        build: Callable[..., Graph],
        *options: Hashable,
        kind: Hashable = None,
    ) -> CacheEntry:
        """The entry for `build(*tensors, *options)`, which is called on copies if there is none.

        A `build` that is made anew for each call needs a `kind`, which says all that its result depends on.
        """
        last = tensors[-1]
        if last.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "edge_index cannot be read while a CUDA graph is being captured: pass a fastfagcn.Graph, "
                "or use cached=True and call the layer once before the capture"
            )
        key: Key = last.data_ptr(), (last.numel(), last.dtype, last.device, kind or build, options)
        entry = self._entries.get(found_key := key) or self._entries.get(found_key := self._latest_like(key))
        # Comparing and building take long, so other threads are not kept waiting for them.
        if entry is None or not all(map(same_contents, tensors, entry.copies)):
            del entry
            return self._add(key, tensors, build, options)
        with self._lock:
            self._hits, entry.measured = self._hits + 1, None
            if entry.serial != self._last_used or entry.source() is None:
                self._entries.pop(found_key, None)
                if entry.source() is None:
                    found_key = key
                    self._watch(last, entry, key)
                self._entries[found_key], self._last_used = entry, entry.serial
                if len(self._entries) > self.max_entries:
                    self._trim()
        return entry

    def info(self) -> CacheInfo:
        """Hits, misses, and the number and size of the graphs held."""
        with self._lock:
            entries = list(self._entries.values())
            return CacheInfo(self._hits, self._misses, len(entries), sum(entry.nbytes for entry in entries))

    def clear(self) -> None:
        """Forget every graph, and reset the counts."""
        with self._lock:
            self._entries.clear()
            self._hits = self._misses = 0

    def _latest_like(self, key: Key) -> Key:
        """Only one candidate is tried, because each comparison on a GPU costs a synchronisation."""
        for other in reversed(list(self._entries)):
            if other[1] == key[1]:
                return other
        return key

    def _add(self, key: Key, tensors: tuple[Tensor, ...], build: Callable, options: tuple) -> CacheEntry:
        with self._lock:
            self._misses += 1
            self._entries.pop(key, None)
            for orphan in [other for other, entry in self._entries.copy().items() if entry.source() is None]:
                self._entries.pop(orphan, None)
        copies = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)
        entry = CacheEntry(copies, build(*copies, *options))
        self._watch(tensors[-1], entry, key)
        if entry.nbytes <= self.max_bytes:
            with self._lock:
                self._entries[key], self._last_used = entry, entry.serial
                self._trim()
        return entry

    def _watch(self, tensor: Tensor, entry: CacheEntry, key: Key) -> None:
        # The callback is not a Python function, in which a Ctrl-C could arrive and be discarded.
        forget = partial(self._entries.pop, key) if entry.nbytes > _MAX_ORPHAN_BYTES else None
        # Watch the storage and not the tensor, because a view such as `edges.t()` is freed as soon as the
        # call returns.
        entry.source = weakref.ref(tensor.untyped_storage(), forget)

    def _trim(self) -> None:
        count = nbytes = 0
        for key, entry in reversed(self._entries.copy().items()):
            count, nbytes = count + 1, nbytes + (entry.measured or entry.nbytes)
            if count > self.max_entries or nbytes > self.max_bytes:
                self._entries.pop(key, None)


graph_cache = GraphCache()
# Another thread may hold the lock at a fork, and does not exist in the child to release it.
os.register_at_fork(after_in_child=graph_cache.renew_lock)


def find_edge_index(
    edge_index: Tensor, conventions: Conventions, num_nodes: int, num_targets: int | None = None
) -> CacheEntry:
    """The shared entry for an `edge_index` without weights."""
    return graph_cache.find((edge_index,), Graph.by_conventions, conventions, num_nodes, num_targets)
