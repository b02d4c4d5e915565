"""Keeps a graph's tensors valid for GPU work that outlives the call: other streams, and CUDA graphs."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fastfagcn.kernels.capture import hold_for_capture, release_finished_captures


def _on_side_stream(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch._C._cuda_getCurrentRawStream(tensor.get_device()) != 0


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def publish(tensors: Iterable[Tensor | None]) -> None:
    """Make tensors that were just computed safe to use on any stream, by waiting for them once."""
    present = [tensor for tensor in tensors if tensor is not None]
    if not present or not present[0].is_cuda or is_capturing(present[0].device):
        return
    release_finished_captures()
    device = present[0].device
    for tensor in present:
        tensor._belongs_to_graph = True  # type: ignore[attr-defined]
    if _on_side_stream(present[0]):  # so that `retain` has nothing to do on the default stream
        for tensor in present:
            tensor.record_stream(torch.cuda.default_stream(device))
    torch.cuda.current_stream(device).synchronize()


def retain(arrays: list[Tensor], weights: Tensor | None) -> None:
    """Note that the current stream is about to read a graph's tensors."""
    if not _on_side_stream(arrays[0]):
        return
    owned = [
        tensor for tensor in (*arrays, weights) if tensor is not None and hasattr(tensor, "_belongs_to_graph")
    ]
    stream = torch.cuda.current_stream(arrays[0].device)
    if torch.cuda.is_current_stream_capturing():
        hold_for_capture(stream.cuda_stream, owned)
        return
    for tensor in owned:
        tensor.record_stream(stream)
