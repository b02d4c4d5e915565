"""Sees each of torch's ops, refuses what a GPU would, places the results, and records them in a capture."""

import threading
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretended_gpu.card import card
from tests.pretended_gpu.memory import ON_HOST, Place, note_copy, place_of, put, put_storage, storages_of

aten = torch.ops.aten
_INDEXED_WRITES = (aten.index_put, aten.index_put_, aten._index_put_impl_)
# The host needs a value from the GPU to finish these: their result, or its size.
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_UNTAGGED_WAITS = (aten._coalesce, aten._to_sparse, aten._to_sparse_csr, aten._to_sparse_csc)
# Up to this many indices, CUDA's `embedding` adds its gradient in a fixed order.
_MOST_ORDERED_EMBEDDINGS = 3072


class Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # The subclass goes first, and its ops on plain tensors come back here.
        if op.namespace == "fastfagcn":
            with _watching():  # Our registered ops are Python functions, whose own ops must be seen.
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        inputs = _tensors_in(*args, *kwargs.values())
        if op.overloadpacket is aten.copy_ and _crosses(*args[:2]):
            return _copy_across(*args, **kwargs)
        place = card.thread.destination or _common_place(op, inputs, args, kwargs)
        return _run(op, place, inputs, args, kwargs)


def _tensors_in(*values):
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [item for item in flat if isinstance(item, Tensor)]


def _crosses(*tensors):
    places = set(map(place_of, tensors))
    return Place.GPU in places and not places.isdisjoint(ON_HOST)


def _copy_across(target, source, non_blocking=False):
    _run(aten.copy_.default, Place.GPU, [target, source], (target, source), {})
    note_copy(source, target, non_blocking)
    return target


def _common_place(op, inputs, args, kwargs):
    places = [place_of(tensor) for tensor in inputs]
    on_host = [tensor for tensor, place in zip(inputs, places, strict=True) if place in ON_HOST]
    if Place.GPU not in places:
        is_undecided = not inputs or (Place.UNDECIDED in places and not any(map(Tensor.dim, on_host)))
        return Place.UNDECIDED if is_undecided else Place.PAGEABLE
    for tensor, place in zip(inputs, places, strict=True):
        if place is Place.UNDECIDED:
            put(tensor, Place.GPU)
    if op.overloadpacket is aten.index or op.overloadpacket in _INDEXED_WRITES:
        _check_indexing(op, *args)
    elif op.overloadpacket is aten.index_fill_:  # Since torch 2.15, `x[indices] = 0` arrives as this.
        _check_indexing(op, args[0], args[2])
    else:
        _check_one_device(op, on_host, args[0] if op._schema.is_mutable else None)
        if _needs_a_value(op, kwargs):
            card.wait(op)
        if _adds_by_atomics(op, args):
            card.note_unordered_sum(op)
    return Place.GPU


def _check_one_device(op, on_host, written):
    """A scalar may be read from the host, as its value travels with the launch."""
    if any(tensor.dim() or tensor is written for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got cuda:0 and cpu")


def _check_indexing(op, indexed, indices, values=None, accumulate=False, *_):
    on_host = [tensor for tensor in _tensors_in(indexed, values) if place_of(tensor) in ON_HOST]
    _check_one_device(op, on_host, indexed)
    indices = _tensors_in(indices)
    if any(place_of(index) in ON_HOST for index in indices):
        card.wait(f"{op}, which copies its indices to the GPU")
    elif any(index.dtype is torch.bool for index in indices):
        is_masked_fill = len(indices) == 1 and on_host and not accumulate
        if not is_masked_fill:
            card.wait(f"{op}, which counts its mask")
    elif on_host:
        card.wait(f"{op}, which copies its value to the GPU")


def _needs_a_value(op, kwargs):
    is_sized_by_data = op.overloadpacket in _UNTAGGED_WAITS or not _WAITING_TAGS.isdisjoint(op.tags)
    return is_sized_by_data and kwargs.get("output_size") is None


def _adds_by_atomics(op, args):
    """Whether three or more floats meet in one sum. Two give the same result in either order."""
    if op.overloadpacket in (aten.index_add, aten.index_add_):
        uses = args[2].unique(return_counts=True)[1]
    elif op.overloadpacket in (aten.scatter_add, aten.scatter_add_):
        uses = torch.zeros_like(args[0], dtype=torch.int64).scatter_(*args[1:3], 1, reduce="add")
    elif op.overloadpacket is aten.embedding_dense_backward and args[1].numel() > _MOST_ORDERED_EMBEDDINGS:
        uses = args[1].unique(return_counts=True)[1]
    else:
        return False
    return args[0].is_floating_point() and bool((uses > 2).any())


def _run(op, place, inputs, args, kwargs):
    capture = None if place in ON_HOST else card.thread.capture
    if capture is not None:
        capture.will_use(inputs)
    generator = kwargs.get("generator")
    if generator is not None and card.owns_generator.get(generator._cdata, False) != (place is Place.GPU):
        raise RuntimeError(f"{op} got a generator of another device than its result's")
    draws = place is Place.GPU and generator is None and torch.Tag.nondeterministic_seeded in op.tags
    call = partial(_call, op, draws)
    out = call(args, kwargs)
    # A view, or the result of an op that works in place, stays where it is.
    given = {id(storage) for tensor in inputs for storage in storages_of(tensor)}
    results, new = _tensors_in(out), []
    for result in results:
        new += [put_storage(storage, place) for storage in storages_of(result) if id(storage) not in given]
    writes = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
    if capture is not None and (new or writes):
        capture.owns(new)
        capture.record(partial(_repeat, call), args, kwargs, results if new else [])
    return out


def _call(op, draws, args, kwargs):
    with card.drawing() if draws else nullcontext():
        return op(*args, **kwargs)


def _repeat(call, args, kwargs, results):
    for result, values in zip(results, _tensors_in(call(args, kwargs)), strict=False):
        result.copy_(values)


@contextmanager
def _watching():
    torch._C._push_on_torch_dispatch_stack(Watcher())
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def is_watching():
    stack = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return any(isinstance(mode, Watcher) for mode in stack)


def install():
    """Watch this thread and all that it starts. The returned function stops watching this one."""
    threading.Thread.run = _watching()(threading.Thread.run)
    torch._C._push_on_torch_dispatch_stack(Watcher())
    return partial(torch._C._pop_torch_dispatch_stack, None)
