"""Pickles of version 0.2 name this module, if a layer in them had `cached=True`. Nothing else uses it."""

from typing import Any

from fastfagcn.graph import conventions as current


class Conventions:
    """Turns what version 0.2 pickled into the number of nodes and today's `Conventions`."""

    def __new__(cls, num_nodes: int, self_loops: bool, normalize: bool, reverse: bool, *rest: Any) -> Any:
        direction, (_, loop_weight, _) = current.DIRECTIONS[reverse], rest
        return num_nodes, current.Conventions(self_loops, normalize, direction, loop_weight)
