"""The package's own native code: the CPU's kernels in the place of CUDA's, and host code that stays there."""

import sys
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fastfagcn import _compat
from fastfagcn.kernels import backends, streams
from fastfagcn.kernels.native import CPU, Executor, extension
from tests.pretended_gpu.card import card
from tests.pretended_gpu.memory import ON_HOST, is_on_gpu, place_of, unwatched
from tests.pretended_gpu.operators import is_watching


def _tensors_in(arguments):
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor) and leaf.numel()]


class _OnGpu:
    """The methods of a CPU backend, as launches on a stream. With `waits`, they return values from there."""

    def __init__(self, on_cpu, waits):
        self._on_cpu, self._waits = on_cpu, waits

    def __getattr__(self, name):
        return partial(self._launch, name, partial(getattr(self._on_cpu, name), Executor(CPU)))

    def _launch(self, name, kernel, executor, *arguments):
        tensors, capture = _tensors_in(arguments), card.thread.capture
        if any(place_of(tensor) in ON_HOST for tensor in tensors):
            raise RuntimeError(f"CUDA error: an illegal memory access: {name} was given the host's memory")
        if executor.stream != torch.cuda.current_stream().cuda_stream:
            raise RuntimeError(f"{name} was launched on another stream than the current one")
        if self._waits:
            card.wait(name)
        if capture is not None:
            capture.will_use(tensors)
            capture.record(kernel, *arguments)
        with unwatched():
            return kernel(*arguments)


def _on_host(function, *arguments):
    if any(map(is_on_gpu, _tensors_in(arguments))):
        raise RuntimeError(f"segmentation fault: {function.__name__} was given the GPU's memory")
    return function(*arguments)


def install():
    for name, function in list(vars(extension).items()):
        if isinstance(function, type(len)):
            setattr(extension, name, partial(_on_host, function))
    extension.probe_gpu = lambda index: ""
    extension.EDGE_SORTERS["cuda"] = _OnGpu(extension.EDGE_SORTERS["cpu"], waits=True)
    backends.KERNELS["cuda"] = _OnGpu(backends.KERNELS["cpu"], waits=False)
    backends.DEVICE_TYPES["cuda"] = "cuda"
    backends.DEVICE_TYPES.pop("triton", None)
    streams.hold_for_capture = lambda stream, tensors: card.thread.capture.held.extend(tensors)

    # The ops take a slower route while a dispatch mode is active. Ours must not count: a real GPU has none.
    real = _compat.count_dispatch_modes
    for name, module in list(sys.modules.items()):
        if name.startswith("fastfagcn.") and vars(module).get("count_dispatch_modes") is real:
            module.count_dispatch_modes = lambda: real() - is_watching()
