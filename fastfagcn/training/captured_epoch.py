"""Replay of a whole training epoch as one CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

# The first call compiles kernels, and the second builds what a graph prepares only when it is used again.
EAGER_CALLS = 2


class Captured:
    """A function of no arguments that runs eagerly at first, and from then on as a CUDA graph.

    Every call does the function's work exactly once, so nothing has to be undone after warming up. The
    returned tensor is overwritten by the next call.
    """

    def __init__(self, function: Callable[[], Tensor]) -> None:
        self._function = function
        self._stream = torch.cuda.Stream()
        self._calls = 0
        self._graph = torch.cuda.CUDAGraph()
        self._output = torch.empty(0)

    def __call__(self) -> Tensor:
        self._calls += 1
        if self._calls <= EAGER_CALLS:
            return self._call_eagerly()
        if self._calls == EAGER_CALLS + 1:
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._output = self._function()
        self._graph.replay()
        return self._output

    def _call_eagerly(self) -> Tensor:
        # Autograd and cuBLAS tie state to a stream, so warm up on the one that will be captured.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._output = self._function()
        torch.cuda.current_stream().wait_stream(self._stream)
        return self._output
