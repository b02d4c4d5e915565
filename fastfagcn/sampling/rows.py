"""Lists of incoming edges in the form that the native sampler reads, and the steps of a hop on them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fastfagcn.graph.structure import MAX_SIZE
from fastfagcn.kernels.native import extension
from fastfagcn.sampling.node_ids import running_total


class Rows(NamedTuple):
    """Row r is `neighbors[starts[r]:][:lengths[r]]`, and `edge_ids` may number those edges.

    All are contiguous and on the host. `starts` is int64, and the rest int32. Native code trusts them.
    """

    starts: Tensor
    lengths: Tensor
    neighbors: Tensor
    edge_ids: Tensor | None = None

    def select(self, rows: Tensor) -> Rows:
        """Some of the rows, whose entries stay where they are."""
        starts, lengths = self.starts.index_select(0, rows), self.lengths.index_select(0, rows)
        return Rows(starts, lengths, self.neighbors, self.edge_ids)

    def draw(
        self, fanout: int = -1, seed: int = 0, streams: Tensor | None = None, replace: bool = False
    ) -> Rows:
        """A uniform sample of each row, or with -1 a copy. It has no gaps, and its starts end with the total.

        Two rows get the same random numbers only if their int32 `streams` are equal.
        """
        replace, most = replace and fanout >= 0, MAX_SIZE if fanout < 0 else min(fanout, MAX_SIZE)
        lengths = self.lengths.sign().mul_(most) if replace else self.lengths.clamp(max=most)
        starts = running_total(lengths)
        if (total := int(starts[-1])) + lengths.numel() > MAX_SIZE:
            raise ValueError(f"the sample would have {total:,} edges; use a smaller batch or fanout")
        edge_ids = None if self.edge_ids is None else lengths.new_empty(total)
        drawn = Rows(starts, lengths, lengths.new_empty(total), edge_ids)
        extension.draw_neighbors(self, streams, seed, replace, drawn, torch.get_num_threads())
        return drawn

    def without(self, rows: Tensor, neighbors: Tensor) -> Rows:
        """A copy in which row `rows[k]` lacks `neighbors[k]`, for each k. These rows must have edge ids."""
        copy = self.draw()
        extension.drop_pairs(copy, (rows.long() << 32 | neighbors).sort().values)
        return copy


def relabel(ids: Tensor, known: Tensor, num_nodes: int) -> Tensor:
    """The `known` nodes followed by the new ones among `ids`. Overwrites each id by its position there."""
    count = known.numel()
    nodes = known.new_empty(count + min(ids.numel(), num_nodes))
    nodes[:count] = known
    return nodes[: extension.relabel(ids, nodes, count)]
