"""The exchange of boundary rows: features travel forward, and their gradients travel back."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastfagcn.distributed.collectives import Peers


class Boundary:
    """Which rows this rank sends to each of the others, and how many it receives.

    Rank r owns the positions from `bounds[r]` up to `bounds[r + 1]`. `wanted` lists, in ascending order and
    so grouped by owner, the positions of other ranks that this one reads.
    """

    def __init__(self, peers: Peers, bounds: Tensor, wanted: Tensor) -> None:
        self._peers = peers
        self._receive_counts = torch.searchsorted(wanted, bounds).diff().tolist()
        self._send_counts = peers.gather_numbers(self._receive_counts)[:, peers.rank].tolist()
        wanted = wanted.to(peers.device)
        asked = wanted.new_empty(sum(self._send_counts))
        peers.all_to_all(wanted, self._receive_counts, asked, self._send_counts)
        self._sent_rows = asked.sub_(int(bounds[peers.rank]))
        self.size = len(wanted)
        self.bytes_sent = 0

    def __call__(self, rows: Tensor) -> Tensor:
        """This rank's rows, followed by those that it reads from other ranks."""
        return _Exchange.apply(rows, self)

    def fetch(self, rows: Tensor) -> Tensor:
        extended = rows.new_empty(len(rows) + self.size, rows.shape[1])
        sent = rows.index_select(0, self._sent_rows)
        self._send(sent, self._send_counts, extended[len(rows) :], self._receive_counts)
        extended[: len(rows)] = rows
        return extended

    def return_gradients(self, extended: Tensor) -> Tensor:
        """The transpose of `fetch`: each row's copies on other ranks are added to it."""
        own, borrowed = extended.split([len(extended) - self.size, self.size])
        returned = extended.new_empty(len(self._sent_rows), extended.shape[1])
        self._send(borrowed, self._receive_counts, returned, self._send_counts)
        total = own.clone(memory_format=torch.contiguous_format)
        # A GPU adds repeated rows in any order. No one rank repeats a row, so rank by rank is deterministic.
        for rows, values in zip(
            self._sent_rows.split(self._send_counts), returned.split(self._send_counts), strict=True
        ):
            total.index_add_(0, rows, values)
        return total

    def _send(
        self, sent: Tensor, send_counts: list[int], received: Tensor, receive_counts: list[int]
    ) -> None:
        self._peers.all_to_all(sent.contiguous(), send_counts, received, receive_counts)
        self.bytes_sent += sent.nbytes


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, boundary: Boundary) -> Tensor:
        ctx.boundary = boundary
        return boundary.fetch(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.boundary.return_gradients(grad), None
