"""The state of the pretended GPU, which tests may read and set."""

import threading
import traceback
from collections import deque
from contextlib import contextmanager
from pathlib import Path

import torch

import fastfagcn

DEVICE = torch.device("cuda", 0)
TOTAL_BYTES = 16 << 30
_PACKAGE = str(Path(fastfagcn.__file__).parent)


class _OfThread(threading.local):
    stream = None  # None is the default stream.
    capture = None  # the CUDA graph that is being recorded
    destination = None  # the place that a Python call has named for its new tensor


class Card:
    def __init__(self):
        self.thread = _OfThread()
        self.generator = torch.Generator()
        self.owns_generator = {}  # by the generator's address, since an op is given a new Python object
        self._in_flight = deque()
        self._copies_begun = 0
        self.reset()

    def reset(self):
        """Forget what has been noted. Tensors stay valid."""
        self.waits = []  # each with its cause and the package's line that led to it
        self.unordered_sums = []  # likewise
        self.context_opener = None  # the first call that needed a CUDA context
        self.replays = 0
        self.forbids_waits = False
        self.free_bytes, self.cached_bytes = TOTAL_BYTES, 0
        self._in_flight.clear()

    def open_context(self, cause):
        self.context_opener = self.context_opener or _located(cause)

    def note_unordered_sum(self, cause):
        self.unordered_sums.append(_located(cause))

    def refuse_during_capture(self, cause):
        if self.thread.capture is not None:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {cause}")

    def begin_copy(self, finish):
        """A copy that the host does not wait for. It ends, with a call of `finish`, as late as it may."""
        self._in_flight.append((self._copies_begun, finish))
        self._copies_begun += 1

    def moment(self):
        """This point in the GPU's queue, for a later `wait`."""
        return self._copies_begun

    def wait(self, cause, moment=None):
        """The host waits until the GPU has reached `moment`, by default the end of its queue."""
        self.open_context(cause)
        self.refuse_during_capture(cause)
        if self.forbids_waits:
            raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")
        self.waits.append(_located(cause))
        while self._in_flight and (moment is None or self._in_flight[0][0] < moment):
            self._in_flight.popleft()[1]()

    @contextmanager
    def drawing(self):
        """Have the CPU's kernels draw from the GPU's generator."""
        of_host = torch.default_generator.get_state()
        torch.default_generator.set_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(of_host)

    @contextmanager
    def setting(self, **values):
        """Set some of this thread's state for a while."""
        before = {name: getattr(self.thread, name) for name in values}
        vars(self.thread).update(values)
        try:
            yield
        finally:
            vars(self.thread).update(before)


def _located(cause):
    for frame, line in traceback.walk_stack(None):
        if frame.f_code.co_filename.startswith(_PACKAGE):
            return f"{cause} at fastfagcn{frame.f_code.co_filename.removeprefix(_PACKAGE)}:{line}"
    return str(cause)


card = Card()
