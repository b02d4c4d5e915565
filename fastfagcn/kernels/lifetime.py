"""Keeps a graph's tensors valid for GPU work that outlives the call: other streams, and CUDA graphs."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fastfagcn.kernels.capture import hold_for_capture, release_finished_captures

# An attribute of each tensor that a graph owns: whether the work that fills it is known to have finished.
_READY = "_fastfagcn_ready"


def _on_side_stream(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch._C._cuda_getCurrentRawStream(tensor.get_device()) != 0


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def publish(tensors: Iterable[Tensor | None]) -> None:
    """Make a graph's new tensors safe to use on any stream. On the default stream this costs no wait."""
    present = [tensor for tensor in tensors if tensor is not None]
    if not present or not present[0].is_cuda or is_capturing(present[0].device):
        return
    release_finished_captures()
    device, made_aside = present[0].device, _on_side_stream(present[0])
    for tensor in present:
        vars(tensor)[_READY] = made_aside
    if made_aside:  # so that `retain` has nothing to do on the default stream
        for tensor in present:
            tensor.record_stream(torch.cuda.default_stream(device))
        torch.cuda.current_stream(device).synchronize()


def retain(arrays: list[Tensor], weights: Tensor | None) -> None:
    """Note that the current stream is about to read a graph's tensors."""
    if not _on_side_stream(arrays[0]):
        return
    owned = [tensor for tensor in (*arrays, weights) if tensor is not None and _READY in vars(tensor)]
    stream = torch.cuda.current_stream(arrays[0].device)
    if torch.cuda.is_current_stream_capturing():  # which begins by waiting for the device
        hold_for_capture(stream.cuda_stream, owned)
        return
    if not all(vars(tensor)[_READY] for tensor in owned):
        torch.cuda.default_stream(stream.device).synchronize()
    for tensor in owned:
        vars(tensor)[_READY] = True
        tensor.record_stream(stream)
