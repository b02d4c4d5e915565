"""CUDA graphs. As real ones do, they know tensors only by their addresses."""

import weakref
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tests.pretended_gpu.card import card
from tests.pretended_gpu.memory import (
    ON_HOST,
    Place,
    bytes_of,
    place_of,
    place_of_storage,
    storages_of,
    unwatched,
)

_GARBAGE = 0xFF  # NaN in every float type, and -1 in every signed integer


class _Address:
    """Where a tensor's values lie. It does not keep them alive."""

    def __init__(self, tensor):
        self._storage = weakref.ref(tensor.untyped_storage())
        self._dtype, self._view = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        if (storage := self._storage()) is None:
            raise RuntimeError("CUDA error: an illegal memory access: a replay uses memory that was freed")
        return Tensor().to(self._dtype).set_(storage, *self._view)


def _recorded(tensor):
    if place_of(tensor) in ON_HOST and not tensor.dim():  # Its value is part of the launch.
        return tensor.detach().clone()
    return _Address(tensor) if tensor.layout is torch.strided else tensor.detach()


class CUDAGraph:
    """The captured work is in fact done, which gives the results their shapes, and is then undone."""

    def __init__(self):
        self._launches = []
        self._pool = {}  # the storages that were allocated during the capture, by id
        self._earlier = {}  # during the capture: each older storage that it uses, and its bytes before
        self.held = []  # what the package has asked to keep alive as long as this graph

    def will_use(self, tensors):
        for storage in (storage for tensor in tensors for storage in storages_of(tensor)):
            is_known = id(storage) in self._pool or id(storage) in self._earlier
            if not is_known and place_of_storage(storage) is not Place.PAGEABLE:
                with unwatched():
                    self._earlier[id(storage)] = storage, bytes_of(storage).clone()

    def owns(self, storages):
        self._pool.update((id(storage), storage) for storage in storages)

    def record(self, function, *arguments):
        with unwatched():
            self._launches.append((function, tree_map_only(Tensor, _recorded, arguments)))

    def undo(self):
        with unwatched():
            for storage, before in self._earlier.values():
                bytes_of(storage).copy_(before)
            for storage in self._pool.values():
                bytes_of(storage).fill_(_GARBAGE)
        self._earlier.clear()

    def replay(self):
        card.refuse_during_capture("a replay")
        card.replays += 1
        with unwatched(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for function, arguments in self._launches:
                function(*tree_map_only(_Address, _Address.tensor, arguments))


@contextmanager
def capturing(graph, stream=None, capture_error_mode="global"):
    """`torch.cuda.graph`. Only the calling thread is held to the rules, whatever the mode."""
    card.wait("the start of a capture")
    random_state = card.generator.get_state()
    try:
        with card.setting(capture=graph, stream=stream or torch.cuda.Stream()):
            yield
    finally:
        graph.undo()
        card.generator.set_state(random_state)
