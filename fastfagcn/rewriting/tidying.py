"""Small changes to a traced graph that keep its meaning, and leave the rules fewer forms to know."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fastfagcn.ops.dispatch import DIRECT_ROUTES
from fastfagcn.rewriting.edge_values import EdgeValue, softmax_by_index
from fastfagcn.rewriting.spellings import GATHERS, SCATTERS, operation, read
from fastfagcn.rewriting.trace import Trace, example

# Operations that read only the shape, dtype and device of their first argument, or of their second.
_MEASURES = {"size", "dim", "ndimension", "numel", "nelement", "len", "is_floating_point", "element_size"}
_MAKERS = {f"new_{fill}" for fill in ("zeros", "ones", "empty", "full", "tensor")}
_MAKERS |= {f"{fill}_like" for fill in ("zeros", "ones", "empty", "full", "rand", "randn")}
_ADAPTERS = {"expand_as", "view_as", "reshape_as", "type_as", "to"}
_VIEWS = {"view", "reshape", "unsqueeze", "expand", "expand_as", "broadcast_to"}


def outline(value: Any) -> Any:
    return value.outline() if isinstance(value, EdgeValue) else value


def reads_only_outline(user: Node, node: Node) -> bool:
    name, others = operation(user)[0], [*user.args[1:], *user.kwargs.values()]
    if name in _ADAPTERS:
        return user.args[0] is not node
    is_field = name == "getattr" and user.args[1] in ("shape", "dtype", "device", "ndim")
    is_measure = name in _MEASURES or name in _MAKERS or name in ("op sym_size", "op sym_numel")
    return (is_field or is_measure) and not any(other is node for other in others)


def call_our_ops_directly(graph: Graph) -> None:
    """Replace our registered ops by the calls that they stand for, which cost several times less Python."""
    for node in graph.nodes:
        home, _, name = str(node.target).removesuffix(".default").partition(".")
        if node.op == "call_function" and home == "fastfagcn" and name in DIRECT_ROUTES:
            node.target, node.meta["is_pure"] = DIRECT_ROUTES[name], True


def follow_private_edits(graph: Graph) -> None:
    """Let the uses of a tensor after `tensor.add_(...)` use that call's result, which is the same tensor."""
    trace = Trace(graph)
    for edit in filter(trace.is_private_edit, trace.nodes):
        for earlier in trace.sharing[trace.storage(edit)]:
            for user in list(earlier.users):
                if trace.position[earlier] < trace.position[edit] < trace.position[user]:
                    user.replace_input_with(earlier, edit)


def expand_repeated_indices(graph: Graph) -> None:
    """An index that is repeated for each channel only to gather or to scatter with need not be copied."""
    trace = Trace(graph)
    for node in trace.nodes:
        if (
            operation(node) == ("repeat", False)
            and not node.kwargs
            and not trace.is_edited_after(node.args[0], node)
        ):  # type: ignore[arg-type]
            calls = [read(GATHERS, user) or read(SCATTERS, user) for user in node.users]
            if all(call is not None and call.index is node and call.input is not node for call in calls):
                node.op, node.target, node.meta["is_pure"] = "call_function", _repeat_by_strides, True


def _repeat_by_strides(index: Tensor, *repeats: Any) -> Tensor:
    counts = repeats if isinstance(repeats[0], int) else repeats[0]
    if len(counts) != index.dim() or any(1 not in pair for pair in zip(counts, index.shape, strict=True)):
        return index.repeat(*counts)
    return index.expand([count * size for count, size in zip(counts, index.shape, strict=True)])


def edge_softmax(score: Tensor, dim: int, index: Tensor, nodes: Tensor) -> Tensor:
    return softmax_by_index(score, dim, index, nodes.shape[dim])


def join_softmaxes(graph: Graph) -> None:
    """Make one node of each exp(score − peak[i]) / total[i], with peak and total over the edges into i."""
    for node in list(graph.nodes):
        if (found := _softmax_ending_at(node)) is None:
            continue
        arguments, chain = found
        score, trace = arguments[0], Trace(graph)
        outside = [(user, part) for part in chain for user in part.users if user not in (*chain, node)]
        is_edited = any(trace.is_edited_after(given, chain[-1]) for given in (score, arguments[2]))
        fills = [given for part in chain for given in part.all_input_nodes if fill_of(given) is not None]
        is_edited |= any(edit not in chain for fill in fills for edit in trace.edits[trace.storage(fill)])
        if (
            is_edited
            or trace.is_interrupted(score, node)
            or not all(reads_only_outline(*pair) for pair in outside)
        ):
            continue
        if any(example(part).shape != example(score).shape for _, part in outside):
            continue
        for user, part in outside:
            user.replace_input_with(part, score)
        node.op, node.target, node.meta["is_pure"] = "call_function", edge_softmax, True
        node.args = arguments
        for part in chain:
            graph.erase_node(part)
    for node in reversed(graph.nodes):  # what only the erased nodes used
        if not node.users and operation(node) in [
            (name, False) for name in (*_VIEWS, *_MEASURES, "new_zeros")
        ]:
            graph.erase_node(node)


def _softmax_ending_at(node: Node) -> tuple[tuple[Any, ...], list[Node]] | None:
    """The arguments of `edge_softmax`, and the nodes that it replaces, last first."""
    chain: list[Node] = []

    def through(name: str, part: Any, count: int = 1) -> Any:
        """The arguments of a node that computes `name`, or as many Nones."""
        if (
            isinstance(part, Node)
            and operation(part)[0] == name
            and len(part.args) == count
            and not part.kwargs
        ):
            chain.append(part)
            return part.args
        return (None,) * count

    powers, gathered_totals = through("div", node, 2)
    if (of_totals := read(GATHERS, gathered_totals)) is None:
        return None
    totals, offset = through("add", of_totals.input, 2)
    # Programs add a tiny offset to guard against 0. Each total is at least 1, so rounding may hide it.
    if totals is None:
        totals, offset = of_totals.input, 0.0
    score, gathered_peaks = through("sub", through("exp", powers)[0], 2)
    if (of_peaks := read(GATHERS, gathered_peaks)) is None or (summing := read(SCATTERS, totals)) is None:
        return None
    peaks = through("detach", of_peaks.input)[0] or of_peaks.input
    if (peaking := read(SCATTERS, peaks)) is None or not isinstance(score, Node):
        return None
    calls, value = (of_totals, of_peaks, summing, peaking), example(node)
    vectors = [_vector_of(call, value.dim()) for call in calls]
    if not (
        (summing.source, summing.reduce, fill_of(summing.input)) == (powers, "sum", 0)
        and (through("detach", peaking.source)[0] or peaking.source, peaking.reduce) == (score, "amax")
        and (not peaking.include_self or fill_of(peaking.input) == -torch.inf)
        and len({call.dim % value.dim() for call in calls}) == 1
        and all(vector is not None and _is_same(vector, vectors[0]) for vector in vectors)
        and (example(score).dtype, example(score).dim()) == (value.dtype, value.dim())
        and example(summing.input).dim() == value.dim()
        and isinstance(offset, float)
        and abs(offset) <= torch.finfo(value.dtype).eps
    ):
        return None
    order = {part: position for position, part in enumerate(node.graph.nodes)}
    chain = sorted({*chain[1:], gathered_totals, totals, gathered_peaks, peaks}, key=order.__getitem__)
    return (score, summing.dim, vectors[0], summing.input), chain[::-1]


def _vector_of(call: Any, dims: int) -> Node | None:
    """The vector that a call's index is, or that was expanded along the other dimensions to make it."""
    index = call.index
    if call.is_spread:
        value = example(index)
        others = [dim for dim in range(dims) if dim != call.dim % dims]
        if value.dim() != dims or not all(
            str(value.stride(d)) == "0" or str(value.shape[d]) == "1" for d in others
        ):
            return None
    while example(index).dim() > 1 and (operation(index)[0] in _VIEWS or _adds_dimensions(index)):
        index = index.args[0]
    return index if example(index).dim() == 1 and example(index).dtype in (torch.int64, torch.int32) else None


def _adds_dimensions(node: Node) -> bool:
    keys = node.args[1] if operation(node)[0] == "getitem" else ()
    return isinstance(keys, tuple) and bool(keys) and all(key in (None, ..., slice(None)) for key in keys)


def _is_same(first: Any, second: Any) -> bool:
    """Whether two nodes are one vector, as when a program writes `edge_index[1]` twice."""
    return first is second or (
        operation(first)[0] == operation(second)[0] == "getitem" and first.args == second.args
    )


def fill_of(node: Any) -> float | None:
    """The number that a new tensor is filled with, if a node makes one."""
    name = (operation(node)[0] or "") if isinstance(node, Node) else ""
    kind = name.removeprefix("new_").removesuffix("_like")
    if kind == "full" and "out" not in node.kwargs:
        fill = node.kwargs.get("fill_value", node.args[-1] if node.args else None)
        return fill if isinstance(fill, (int, float)) else None
    return {"zeros": 0, "ones": 1}.get(kind) if name and "out" not in node.kwargs else None
