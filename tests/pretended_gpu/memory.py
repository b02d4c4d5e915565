"""Where a tensor is said to be, and copies between the host and the GPU.

The place belongs to the storage, so that views, `detach` and `Parameter` keep it.
"""

import enum

import torch
from torch import Tensor

from tests.pretended_gpu.card import card

# Inside this context, ops run on the CPU unseen by the pretended GPU.
unwatched = torch._C._DisableTorchDispatch

_PARTS = {
    torch.sparse_coo: (Tensor._values, Tensor._indices),
    torch.sparse_csr: (Tensor.values, Tensor.crow_indices, Tensor.col_indices),
    torch.sparse_bsr: (Tensor.values, Tensor.crow_indices, Tensor.col_indices),
    torch.sparse_csc: (Tensor.values, Tensor.ccol_indices, Tensor.row_indices),
    torch.sparse_bsc: (Tensor.values, Tensor.ccol_indices, Tensor.row_indices),
}


class Place(enum.Enum):
    PAGEABLE = enum.auto()
    PINNED = enum.auto()
    GPU = enum.auto()
    # torch's C++ made it "on the device of" some other tensor, which we cannot see. Its first use decides.
    UNDECIDED = enum.auto()


ON_HOST = (Place.PAGEABLE, Place.PINNED)


def storages_of(tensor):
    """A dense tensor's one storage, or those of a sparse tensor's parts."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch.func.debug_unwrap(tensor)
    if tensor.layout is torch.strided:
        return [tensor.untyped_storage()]
    with unwatched(), torch.no_grad(), torch._C._DisableFuncTorch():
        return [part(tensor).untyped_storage() for part in _PARTS[tensor.layout]]


def place_of_storage(storage):
    return getattr(storage, "pretended_place", Place.PAGEABLE)


def place_of(tensor):
    return place_of_storage(storages_of(tensor)[0])


def is_on_gpu(tensor):
    return place_of(tensor) is Place.GPU


def put_storage(storage, place):
    if place in (Place.GPU, Place.PINNED):
        card.open_context(f"an allocation of {place.name} memory")
    storage.pretended_place = place
    return storage


def put(tensor, place):
    for storage in storages_of(tensor):
        put_storage(storage, place)
    return tensor


def bytes_of(storage):
    """Call this `unwatched`."""
    return Tensor().byte().set_(storage)


def note_copy(source, target, non_blocking):
    """Apply the rules to a copy between the host and the GPU, which has just been made."""
    is_upload = is_on_gpu(target)
    on_host = source if is_upload else target
    if not on_host.numel():
        return
    # With pageable memory, CUDA may wait for the stream even if it is asked not to.
    if not non_blocking or place_of(on_host) is not Place.PINNED:
        card.wait(
            f"a {'pageable' if non_blocking else 'blocking'} copy {'to' if is_upload else 'from'} the GPU"
        )
    elif card.thread.capture is None:
        (_read_late if is_upload else _write_late)(on_host)


def _read_late(source):
    with unwatched():
        given = source.detach().clone()

    def finish():
        with unwatched():
            if not torch.allclose(source, given, rtol=0, atol=0, equal_nan=True):
                raise RuntimeError("pinned memory was changed while the GPU could still be copying it")

    card.begin_copy(finish)


def _write_late(target):
    with unwatched():
        target = target.data
        values = target.clone()
        target.fill_(torch.nan if target.is_floating_point() else -1)

    def finish():
        with unwatched():
            target.copy_(values)

    card.begin_copy(finish)
