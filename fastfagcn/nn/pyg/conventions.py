"""How a layer reads a graph."""

from typing import NamedTuple


class Conventions(NamedTuple):
    """What a layer's options and features say about its `edge_index`."""

    num_nodes: int
    self_loops: bool = False
    normalize: bool = False
    reverse: bool = False  # whether row 1 of an `edge_index` holds the sources
    num_targets: int | None = None  # set if they are counted apart from the nodes, which are then the sources
    loop_weight: float = 1.0  # of an added loop, if the other edges have weights
    uses_weights: bool = True  # whether those in a matrix or a Graph count

    @property
    def num_receivers(self) -> int:
        return self.num_nodes if self.num_targets is None else self.num_targets

    @property
    def num_loops(self) -> int:
        """Loops join the numbers that both a source and a target have."""
        return self.num_nodes if self.num_targets is None else min(self.num_nodes, self.num_targets)
