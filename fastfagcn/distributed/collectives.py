"""The messages between ranks. Every rank of the group must make the same calls in the same order."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastfagcn.training.errors import lost_peer


class Peers:
    """The ranks of a process group, which talk in contiguous tensors on `device`."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("group does not include this rank")

    def sum(self, tensor: Tensor) -> Tensor:
        """Replace the tensor by its sum over the ranks."""
        self._call(dist.all_reduce, tensor)
        return tensor

    def broadcast(self, tensor: Tensor, sender: int = 0) -> Tensor:
        """Replace the tensor by that of the sender."""
        if tensor.numel():
            self._call(dist.broadcast, tensor, group_src=sender)
        return tensor

    def swap(
        self, sent: Tensor, send_counts: list[int], received: Tensor, receive_counts: list[int]
    ) -> Tensor:
        """Send the next `send_counts[r]` rows to each rank r, and fill `received` likewise."""
        self._call(dist.all_to_all_single, received, sent, receive_counts, send_counts)
        return received

    def tabulate(self, numbers: list[int]) -> Tensor:
        """A table on the CPU, whose row r holds the numbers of rank r."""
        table = torch.zeros(self.count, len(numbers), dtype=torch.int64)
        table[self.rank] = torch.tensor(numbers)
        return self.sum(table.to(self.device)).cpu()

    def in_turn(self, rows: Tensor) -> Iterator[Tensor]:
        """The rows of each rank, however many it has, one rank at a time."""
        for sender, (count,) in enumerate(self.tabulate([len(rows)]).tolist()):
            block = rows.contiguous() if sender == self.rank else rows.new_empty(count, *rows.shape[1:])
            yield self.broadcast(block, sender)

    def _call(self, collective: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        try:
            collective(*arguments, group=self.group, **options)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # gloo has no exception class for a lost peer
            raise lost_peer(self.rank, error) from error
