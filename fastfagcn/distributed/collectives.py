"""The messages between ranks. Every rank of the group must make the same calls in the same order."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor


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


class Peers:
    """The ranks of a process group, whose messages are contiguous tensors on `device`."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("group does not include this rank")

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
