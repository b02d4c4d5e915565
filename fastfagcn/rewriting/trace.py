"""What a traced graph shows about each tensor: who edits it, and whether it leaves the graph."""

import re
from collections import defaultdict
from collections.abc import Hashable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from fastfagcn.rewriting.findings import users_line
from fastfagcn.rewriting.spellings import operation

# These watch a tensor's gradient, which is as good as editing it.
_WATCHERS = ("register_hook", "retain_grad", "backward")


def example(node: Any) -> Any:
    """The tensor without data, or other value, that a node gave while it was traced."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def memory_order(node: Node) -> tuple[int, ...]:
    """The dimensions of a node's tensor, from the largest stride to the smallest. Empty if in doubt."""
    value = example(node)
    strides = value.stride() if isinstance(value, Tensor) and value.layout is torch.strided else ()
    ranks = [sum(statically_known_true(stride >= other) for other in strides) for stride in strides]
    order = tuple(sorted(range(len(strides)), key=lambda dim: -ranks[dim]))
    return order if all(statically_known_true(strides[a] >= strides[b]) for a, b in pairwise(order)) else ()


def line_of(node: Node) -> str:
    places = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return users_line(tuple((file, int(number)) for file, number in reversed(places)))


def is_opaque(node: Node) -> bool:
    """Whether it may do anything, such as switch gradients or autocast, or edit its arguments."""
    name = operation(node)[0]
    return node.op.startswith("call") and not node.meta.get("is_pure") and (name is None or name in _WATCHERS)


def edited_by(node: Node) -> list[Node]:
    in_place = operation(node)[1]
    if is_opaque(node) or "out" in node.kwargs:
        return node.all_input_nodes
    if node.target is functional.embedding and _max_norm(*node.args, **node.kwargs):
        return node.all_input_nodes
    is_on_a_list = bool(node.args) and isinstance(node.args[0], (list, tuple))
    return [] if not in_place else node.all_input_nodes if is_on_a_list else node.all_input_nodes[:1]


def _max_norm(*args: Any, max_norm: Any = None, **_: Any) -> Any:
    """With this argument, an embedding rescales the rows of its weight in place."""
    return args[3] if len(args) > 3 else max_norm


class Trace:
    """Tensors that may share memory have the same `storage`, and an edit of one is an edit of all."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = list(graph.nodes)
        self.position = {node: position for position, node in enumerate(self.nodes)}
        self._examples = {node: _memory(example(node)) for node in self.nodes}
        # Inputs that were apart while tracing may overlap in a later call.
        inputs = [
            node for node in self.nodes if node.op == "placeholder" and self._examples[node] is not None
        ]
        self._inputs = {id(self._examples[n]): (example(n).dtype, example(n).dim() > 0) for n in inputs}
        self.sharing: dict[Hashable, list[Node]] = defaultdict(list)
        for node in self.nodes:
            self.sharing[self.storage(node)].append(node)
        self.edits: dict[Hashable, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for edited in edited_by(node):
                self.edits[self.storage(edited)].append(node)
        self._returned = {self.storage(node) for node in self.nodes[-1].all_input_nodes}
        self._opaque = [self.position[node] for node in self.nodes if is_opaque(node)]

    def storage(self, node: Node) -> Hashable:
        memory = self._examples.get(node)
        return node if memory is None else self._inputs.get(id(memory), id(memory))

    def is_input(self, node: Node) -> bool:
        return self.storage(node) in self._inputs.values()

    def edits_inputs(self) -> bool:
        """Whether running it twice would do harm. A counter, as of a batch norm, is not worth that care."""
        return any(
            self.edits[storage] for storage in self._inputs.values() if storage != (torch.int64, False)
        )

    def is_edited_after(self, node: Node, moment: Node) -> bool:
        return any(self.position[edit] > self.position[moment] for edit in self.edits[self.storage(node)])

    def is_shared(self, node: Node) -> bool:
        """Whether code outside the graph can reach it."""
        return self.is_input(node) or self.storage(node) in self._returned

    def is_interrupted(self, first: Node, last: Node) -> bool:
        """Whether an opaque call comes between two nodes."""
        return any(self.position[first] < position < self.position[last] for position in self._opaque)

    def is_private_edit(self, node: Node) -> bool:
        """Whether a node edits and returns an intermediate tensor of which there are no views."""
        target = node.args[0] if node.args else None
        if (
            not operation(node)[1]
            or not isinstance(target, Node)
            or self.storage(node) != self.storage(target)
        ):
            return False
        _, *earlier = [n for n in self.sharing[self.storage(node)] if self.position[n] <= self.position[node]]
        return not self.is_input(node) and all(operation(other)[1] for other in earlier)


def _memory(value: Any) -> Any:
    """The storage of a traced value. The pieces of a split share one, so the first stands for them all."""
    value = value[0] if isinstance(value, (tuple, list)) and value else value
    is_plain = isinstance(value, Tensor) and not value.is_sparse and not hasattr(value, "__tensor_flatten__")
    return value.untyped_storage() if is_plain else None
