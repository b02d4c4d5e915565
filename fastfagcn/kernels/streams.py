"""Keeps a graph's tensors valid for GPU work that outlives the call: other streams, and CUDA graphs."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fastfagcn._compat import raw_stream
from fastfagcn.kernels.captured_tensors import hold_for_capture, release_finished_captures
from fastfagcn.kernels.layout import Layout
from fastfagcn.kernels.native import CPU

# An attribute of each tensor that a graph owns: whether the work that fills it is known to have finished.
_READY = "_fastfagcn_ready"


def is_capturing(device: torch.device) -> bool:
    return device != CPU and device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def share_between_streams(tensors: Iterable[Tensor | None]) -> None:
    """Make a graph's new tensors safe to use on any stream. On the default stream this costs no wait."""
    present = [tensor for tensor in tensors if tensor is not None and tensor.is_cuda]
    if not present or is_capturing(device := present[0].device):
        return
    release_finished_captures()
    on_side_stream = raw_stream(device.index) != 0
    for tensor in present:
        vars(tensor)[_READY] = on_side_stream
    if on_side_stream:  # Waiting now means that later calls on the default stream need no bookkeeping.
        for tensor in present:
            tensor.record_stream(torch.cuda.default_stream(device))
        torch.cuda.current_stream(device).synchronize()


def keep_for_current_stream(graph: Layout, weights: Tensor | None) -> None:
    """Note that the current stream is about to walk a graph's incoming edges."""
    device = graph.device
    if raw_stream(device.index) == 0:
        return
    fields = (*graph.incoming, graph.target_scale, graph.source_scale, weights)
    owned = [field for field in fields if isinstance(field, Tensor) and _READY in vars(field)]
    stream = torch.cuda.current_stream(device)
    if torch.cuda.is_current_stream_capturing():  # A capture begins by waiting for the device.
        hold_for_capture(stream.cuda_stream, owned)
        return
    if not all(vars(tensor)[_READY] for tensor in owned):
        torch.cuda.default_stream(device).synchronize()
    for tensor in owned:
        vars(tensor)[_READY] = True
        tensor.record_stream(stream)
