"""`torch.cuda`, and the other parts of torch that ask what kind of device there is."""

import itertools
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from tests.pretended_gpu.capture import CUDAGraph, capturing
from tests.pretended_gpu.card import DEVICE, TOTAL_BYTES, card

# It is too old for our Triton kernels, and its cache is so small that the tests' graphs get tuned.
_PROPERTIES = SimpleNamespace(
    name="pretended GPU", major=7, minor=0, total_memory=TOTAL_BYTES, L2_cache_size=1 << 16
)


class Stream:
    """All work is done at once, so streams differ only in their handles."""

    device, device_index = DEVICE, DEVICE.index
    _handles = itertools.count()  # The default stream is made first, and gets 0.

    def __init__(self, device=None):
        self.cuda_stream = next(self._handles)

    def wait_stream(self, other):
        """Only the GPU waits."""

    def synchronize(self):
        card.wait("Stream.synchronize")

    def is_capturing(self):
        return card.thread.capture is not None and self is card.thread.stream


_DEFAULT_STREAM = Stream()


class Event:
    _moment = None

    def record(self, stream=None):
        self._moment = card.moment()

    def synchronize(self):
        if self._moment is not None:
            card.wait("Event.synchronize", self._moment)


class Generator:
    """Always makes one of the CPU's. The card remembers which were made for it."""

    def __new__(cls, device="cpu"):
        generator = torch._C.Generator()
        card.owns_generator[generator._cdata] = torch.device(device).type == "cuda"
        return generator


def _current_stream(device=None):
    card.open_context("current_stream")
    return card.thread.stream or _DEFAULT_STREAM


def _mem_get_info(device=None):
    card.open_context("mem_get_info")
    return card.free_bytes, TOTAL_BYTES


class _Selecting(nullcontext):
    def __init__(self, device):
        super().__init__()
        if device != -1:  # which torch takes for "leave it as it is"
            card.open_context("torch.cuda.device")


def _get_rng_state(device=None):
    card.refuse_during_capture("get_rng_state")
    return card.generator.get_state()


def _set_rng_state(state, device=None):
    card.refuse_during_capture("set_rng_state")
    card.generator.set_state(state)


def _install_cuda():
    vars(torch.cuda).update(
        _initialized=True,
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=_Selecting,
        get_device_properties=lambda device=None: _PROPERTIES,
        mem_get_info=_mem_get_info,
        memory_reserved=lambda device=None: card.cached_bytes,
        memory_allocated=lambda device=None: 0,
        empty_cache=lambda: None,
        default_generators=(card.generator,),
        manual_seed_all=card.generator.manual_seed,
        get_rng_state=_get_rng_state,
        set_rng_state=_set_rng_state,
        Stream=Stream,
        Event=Event,
        stream=lambda stream: card.setting(stream=stream),
        current_stream=_current_stream,
        default_stream=lambda device=None: _DEFAULT_STREAM,
        synchronize=lambda device=None: card.wait("torch.cuda.synchronize"),
        set_sync_debug_mode=lambda mode: setattr(card, "forbids_waits", mode == "error"),
        _sleep=lambda cycles: None,
        CUDAGraph=CUDAGraph,
        graph=capturing,
        is_current_stream_capturing=lambda: card.thread.capture is not None,
    )
    torch.Generator = Generator
    torch._C._cuda_getCurrentRawStream = lambda index: _current_stream().cuda_stream
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
    torch.accelerator.current_stream = _current_stream


def _install_autocast():
    """The CPU's autocast stands in for CUDA's, as it is the one that acts on these tensors."""

    def for_cpu(function):
        return lambda device_type="cuda": function("cpu" if device_type == "cuda" else device_type)

    def init(self, device_type, dtype=None, *args, **options):
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        real_init(self, device_type, dtype, *args, **options)

    real_init, torch.autocast.__init__ = torch.autocast.__init__, init
    torch.is_autocast_enabled = for_cpu(torch.is_autocast_enabled)
    torch.get_autocast_dtype = for_cpu(torch.get_autocast_dtype)


def _install_grouping():
    """Optimizers sort their tensors by device in C++, and then move their scalars to each group's."""
    real = torch._C._group_tensors_by_device_and_dtype

    def group(lists, with_indices=False):
        return {
            (found[0][0][0].device, dtype): found for (_, dtype), found in real(lists, with_indices).items()
        }

    torch._C._group_tensors_by_device_and_dtype = group


def install():
    _install_cuda()
    _install_autocast()
    _install_grouping()
