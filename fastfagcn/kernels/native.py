"""The compiled extension, and what its calls need from torch: threads, streams and memory."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfagcn._compat import raw_stream

# Loaded after torch, so that both use one OpenMP runtime.
extension: Any = import_module("fastfagcn._native")
if getattr(extension, "INTERFACE", 0) != 1:  # An editable install keeps its old build through a `git pull`.
    raise ImportError(f"{extension.__file__} was built from other sources: run `pip install -e .` again")

CPU = torch.device("cpu")  # Comparing with it is much quicker than asking for a device's type.
HUGE_PAGES_FROM = 4 << 20  # bytes, the least that is sure to contain a whole huge page


def on_huge_pages(tensor: Tensor) -> Tensor:
    """Ask for huge pages for a new, large tensor: faulting in small ones can take longer than a kernel."""
    if type(tensor) is Tensor and tensor.nbytes >= HUGE_PAGES_FROM and tensor.is_cpu:
        extension.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def new_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return on_huge_pages(torch.empty(shape, dtype=dtype, device=device))


def new_vector(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`new_tensor` for one dimension, in half its time. A small graph's preparation makes seven."""
    vector = torch.empty(count, dtype=dtype, device=device)
    return vector if 8 * count < HUGE_PAGES_FROM else on_huge_pages(vector)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _new_bytes(count: int, device: torch.device) -> Tensor:
    return new_vector(count, torch.uint8, device)


class Executor(NamedTuple):
    """Where a native call runs, and how it gets working memory: `allocate(bytes, memory)`."""

    memory: torch.device
    threads: int = 1
    device: int = -1  # the GPU's index
    stream: int = 0
    allocate: Callable[[int, torch.device], Tensor] = _new_bytes


@cache
def _on_cpu(threads: int) -> Executor:
    return Executor(CPU, threads)


def run_on(device: torch.device, kernel: Callable[..., Any], *arguments: Any) -> Any:
    """Call `kernel(executor, *arguments)` on torch's threads, or on its current stream of that GPU."""
    if device == CPU or device.type != "cuda":
        return kernel(_on_cpu(torch.get_num_threads()), *arguments)
    executor = Executor(device, device=device.index, stream=raw_stream(device.index))
    if device.index == torch.cuda.current_device():  # spares the cost of the context below
        return kernel(executor, *arguments)
    with torch.cuda.device(device):
        return kernel(executor, *arguments)
