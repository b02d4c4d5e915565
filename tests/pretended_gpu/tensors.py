"""The Python functions that name a device, ask for a tensor's, or read its memory."""

from functools import wraps

import torch
from torch import Tensor
from torch.jit._builtins import _register_builtin
from torch.utils._device import _device_constructors

from tests.pretended_gpu.card import DEVICE, card
from tests.pretended_gpu.memory import (
    Place,
    bytes_of,
    is_on_gpu,
    note_copy,
    place_of,
    place_of_storage,
    put,
    put_storage,
    unwatched,
)

_Real = torch._C.TensorBase
# These copy given values. All other factories fill their result where it is.
_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor", "sparse_")


def _named_place(device):
    """None for a device such as "meta", which is left to torch."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return {"cuda": Place.GPU, "cpu": Place.PAGEABLE}.get(device.type)


def _filling(make):
    @wraps(make)
    def factory(*args, device=None, pin_memory=False, **options):
        if device is None:
            like = args[0] if args else None
            place = Place.GPU if isinstance(like, Tensor) and is_on_gpu(like) else Place.PAGEABLE
        elif (place := _named_place(device)) is None:
            return make(*args, device=device, **options)
        else:
            options["device"] = "cpu"
        place = Place.PINNED if pin_memory else place
        with card.setting(destination=place):
            out = make(*args, **options)
        return out if "out" in options else put(out, place)

    return factory


def _copying(make):
    @wraps(make)
    def factory(*args, device=None, pin_memory=False, requires_grad=False, **options):
        if device is None and make is _Real.new_tensor:
            device = args[0].device
        if device is not None and _named_place(device) is None:
            return make(*args, device=device, requires_grad=requires_grad, **options)
        out = make(*args, **options, **({} if device is None else {"device": "cpu"}))
        if place_of(out) is Place.UNDECIDED:
            put(out, Place.PAGEABLE)
        out = out.pin_memory() if pin_memory else out if device is None else out.to(device)
        return out.requires_grad_() if requires_grad else out

    return factory


class _Transfer(torch.autograd.Function):
    """A copy to the other side, whose gradient is copied back."""

    @staticmethod
    def forward(tensor, non_blocking):
        # As in torch, a copy to the host that is not to block goes to pinned memory.
        place = Place.GPU if not is_on_gpu(tensor) else Place.PINNED if non_blocking else Place.PAGEABLE
        out = _copy_in(place, tensor)
        note_copy(tensor, out, non_blocking)
        return out

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.home = inputs[0].device

    @staticmethod
    def backward(ctx, grad):
        return grad.to(ctx.home), None


def _copy_in(place, tensor):
    with card.setting(destination=place):
        return put(tensor.clone(), place)


def _to(self, *args, copy=False, **options):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **options)
    if device is not None:
        if (place := _named_place(device)) is None or self.is_meta:
            return _Real.to(self, *args, copy=copy, **options)
        if place_of(self) is Place.UNDECIDED:
            put(self, place)
        elif is_on_gpu(self) != (place is Place.GPU):
            self, copy = _Transfer.apply(self, non_blocking), False
    return _Real.to(
        self, dtype or self.dtype, copy=copy, memory_format=memory_format or torch.preserve_format
    )


def _cuda(self, device=None, non_blocking=False):
    _named_place(DEVICE if device is None else device)
    return self.to(DEVICE, non_blocking=non_blocking)


def _pin_memory(self):
    if is_on_gpu(self):
        raise RuntimeError("cannot pin a tensor on cuda:0: only dense CPU tensors can be pinned")
    return self if self.is_pinned() else _copy_in(Place.PINNED, self)


def _numpy(self, *, force=False):
    if is_on_gpu(self) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    on_host = self.detach().cpu() if force else self
    with unwatched():
        return _Real.numpy(on_host, force=force)


def _tolist(self):
    if is_on_gpu(self):
        card.wait("tolist")
    with unwatched():
        return _Real.tolist(self)


def _clone_storage(self):
    """`copy.deepcopy` of a tensor comes here."""
    with unwatched():
        clone = bytes_of(self).clone().untyped_storage()
    return put_storage(clone, Place.GPU) if place_of_storage(self) is Place.GPU else clone


def _saved_location(storage):
    return str(DEVICE) if place_of_storage(storage) is Place.GPU else None


def _restore_location(storage, location):
    return put_storage(storage, Place.GPU) if location.startswith("cuda") else None


def install():
    # torch's own list of the functions that take `device`, and then those that follow another tensor.
    names = [make.__name__ for make in _device_constructors() if getattr(torch, make.__name__, None) is make]
    factories = [(torch, name) for name in dir(torch) if name in names or name.endswith("_like")]
    factories += [(Tensor, name) for name in dir(Tensor) if name.startswith("new_")]
    for owner, name in factories:
        factory = (_copying if name.startswith(_FROM_DATA) else _filling)(getattr(owner, name))
        setattr(owner, name, factory)
        _register_builtin(factory, f"aten::{name}")  # TorchScript knows its built-in functions by identity.
    Tensor._make_wrapper_subclass = staticmethod(_filling(Tensor._make_wrapper_subclass))

    Tensor.device = property(lambda self: DEVICE if is_on_gpu(self) else _Real.device.__get__(self))
    Tensor.is_cuda = property(is_on_gpu)
    Tensor.is_cpu = property(lambda self: self.device.type == "cpu")
    Tensor.get_device = lambda self: 0 if is_on_gpu(self) else -1
    Tensor.is_pinned = lambda self: place_of(self) is Place.PINNED
    Tensor.to, Tensor.cuda, Tensor.cpu = _to, _cuda, lambda self: self.to("cpu")
    Tensor.pin_memory, Tensor.numpy, Tensor.tolist = _pin_memory, _numpy, _tolist
    Tensor.record_stream = lambda self, stream: None
    torch.UntypedStorage.clone = _clone_storage
    torch.serialization.register_package(0, _saved_location, _restore_location)
