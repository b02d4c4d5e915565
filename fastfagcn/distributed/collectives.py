"""The messages between ranks. Every rank of the group must make the same calls in the same order."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

# How often a rank that works alone tells the others that it still does.
HEARTBEAT_SECONDS = 1.0


@contextmanager
def naming_lost_peers() -> Iterator[None]:
    """Turn the failure of a message between ranks into a ConnectionError that says what it means."""
    try:
        yield
    except RuntimeError as error:
        # gloo has no exception class for this, but its message names the source file that failed.
        if not isinstance(error, dist.DistError) and "gloo/transport" not in str(error):
            raise
        raise ConnectionError(
            f"rank {dist.get_rank()} could not reach the other ranks; one of them may have stopped: {error}"
        ) from error


def served_devices(group: dist.ProcessGroup | None) -> dict[str, str]:
    """The group's backend for each type of device. `get_backend` says "undefined" if none was named."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {device: backend for device, _, backend in pairs}


class Peers:
    """The ranks of a process group, whose messages are contiguous tensors on `device`.

    By default that is the CPU, or the current GPU if the group cannot send from the CPU.
    """

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device | str | None = None) -> None:
        self.group, self.rank, self.count = group, dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("group does not include this rank")
        if device is None:
            device = "cpu" if "cpu" in served_devices(group) else "cuda"
        self.device = torch.empty(0, device=device).device  # "cuda" becomes the current GPU

    def call_on_first(self, function: Callable[[], T]) -> T | None:
        """Rank 0 calls the function, which must send no message, and the others wait and get None.

        A thread sends them heartbeats meanwhile. The group's timeout, which for NCCL is 10 minutes, therefore
        limits how long rank 0 may be silent, and not how long it may work.
        """
        if self.rank:
            while self._heartbeat():
                pass
            return None
        ended = Event()

        def keep_beating() -> None:
            while not ended.wait(HEARTBEAT_SECONDS):
                self._heartbeat(is_working=True)

        with ThreadPoolExecutor(1, "fastfagcn-heartbeat") as pool:
            beating = pool.submit(keep_beating)
            try:
                result = function()
            finally:
                ended.set()
        beating.result()
        self._heartbeat(is_working=False)
        return result

    def _heartbeat(self, is_working: bool = False) -> bool:
        """Whether rank 0 says that it is working."""
        # A new thread's current GPU is the first, which may be another rank's.
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            return bool(self.broadcast(torch.tensor([int(is_working)], device=self.device)))

    @naming_lost_peers()
    def sum(self, tensor: Tensor) -> Tensor:
        """Replace the tensor by its sum over the ranks."""
        dist.all_reduce(tensor, group=self.group)
        return tensor

    @naming_lost_peers()
    def broadcast(self, tensor: Tensor, sender: int = 0) -> Tensor:
        """Replace the tensor by that of the sender."""
        if tensor.numel():
            dist.broadcast(tensor, group=self.group, group_src=sender)
        return tensor

    @naming_lost_peers()
    def all_to_all(
        self, sent: Tensor, send_counts: list[int], received: Tensor, receive_counts: list[int]
    ) -> None:
        """Send the next `send_counts[r]` rows to each rank r, and fill `received` likewise."""
        dist.all_to_all_single(received, sent, receive_counts, send_counts, self.group)

    def gather_numbers(self, numbers: list[int]) -> Tensor:
        """A table on the CPU, whose row r holds the numbers of rank r."""
        table = torch.zeros(self.count, len(numbers), dtype=torch.int64)
        table[self.rank] = torch.tensor(numbers)
        return self.sum(table.to(self.device)).cpu()

    def gather_rows(self, rows: Tensor) -> Iterator[Tensor]:
        """The rows of each rank, however many it has, one rank at a time."""
        for sender, (count,) in enumerate(self.gather_numbers([len(rows)]).tolist()):
            block = rows.contiguous() if sender == self.rank else rows.new_empty(count, *rows.shape[1:])
            yield self.broadcast(block, sender)
