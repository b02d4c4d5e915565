"""Rewrites the graphs that torch.compile traces. It generates no code.

Each operation that may see gathered rows becomes a `Step`, and the rows pass between steps as `EdgeValue`s.
The trace shows every use of them, which is what makes that safe:

- An operation without a rule is given real tensors.
- Rows that are edited, that leave the graph, or that outlive a change of mode are made at once.
- An operand that the program edits later is copied first.
"""

from collections.abc import Callable
from functools import partial
from inspect import signature
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import checkpoint

from fastfagcn._compat import CHECKPOINT_CONTEXT, TRACED_CHECKPOINT, is_checkpointed
from fastfagcn.checks import FEATURE_DTYPES
from fastfagcn.rewriting import rules, tidying
from fastfagcn.rewriting.edge_values import EdgeValue
from fastfagcn.rewriting.findings import Findings, running
from fastfagcn.rewriting.indices import known
from fastfagcn.rewriting.single_calls import outside_single_calls
from fastfagcn.rewriting.spellings import GATHERS, SCATTERS, keywords, operation, read
from fastfagcn.rewriting.steps import Step
from fastfagcn.rewriting.trace import Trace, example, line_of, memory_order

_DEVICES = "cpu", "cuda"
_SUMS_OF_CHANNELS = {"sum", "mean", "linear", "matmul", "mm", "mv", "addmm"}
_SUMS_OF_CHANNELS |= {"einsum", "vecdot", "cosine_similarity"}
_KEEP_OPERANDS = {"add", "sub", "rsub", "mul", "cat", "hstack", "column_stack", "edge_softmax"}


def backend(module: GraphModule, _: Any, options: dict[str, Any] | None = None) -> Callable[..., Any]:
    """What `torch.compile(model, backend="fastfagcn")` calls. Its one option is `report`."""
    options = dict(options or {})
    findings = Findings(options.pop("report", None))
    if options:
        raise ValueError(f"the only option of backend='fastfagcn' is 'report', got {list(options)}")
    return Rewritten(module, findings if findings.report else None).run


class Rewritten:
    """A rewritten graph. It `has_gathers` if gathered rows reach an operation that the kernels can do."""

    def __init__(self, module: GraphModule, findings: Findings | None = None) -> None:
        self.has_gathers, self._findings = False, findings
        for node in module.graph.nodes:
            if getattr(node.target, "__name__", None) == TRACED_CHECKPOINT:
                self._restore_checkpoint(node, getattr(module, node.args[0].target))
        tidying.call_our_ops_directly(module.graph)
        self._as_traced, self._most_indices_in_vain = _code_of(module), -1
        tidying.follow_private_edits(module.graph)
        tidying.join_softmaxes(module.graph)
        tidying.expand_repeated_indices(module.graph)
        rewriter = _Rewriter(module.graph)
        self._edits_inputs = rewriter.trace.edits_inputs()
        self.has_gathers |= rewriter.rewrite()
        self.dead_ends = rewriter.dead_ends
        self._rewritten = _code_of(module)
        given = [example(node) for node in module.graph.find_nodes(op="placeholder")]
        self._index_places = [at for at, value in enumerate(given) if _is_integer(value)]

    def _restore_checkpoint(self, node: Node, body: GraphModule) -> None:
        """The tracer leaves recomputing to a compiler. Without one, it would forget the dropout masks."""
        inner = Rewritten(body)
        context = {"context_fn": body.meta[CHECKPOINT_CONTEXT]} if CHECKPOINT_CONTEXT in body.meta else {}
        node.target = _named("checkpoint", partial(checkpoint, inner.run, use_reentrant=False, **context))
        node.args, node.kwargs = node.args[1:], {}
        self.has_gathers |= inner.has_gathers

    def run(self, *inputs: Any) -> Any:
        before = getattr(known, "indices", {}), running.findings
        known.indices, running.findings = {}, self._findings or running.findings
        running.has_met_gathers |= self.has_gathers
        running.is_unrepeatable |= self._edits_inputs or is_checkpointed()
        modes = torch.is_grad_enabled(), *map(torch.is_autocast_enabled, _DEVICES)
        try:
            with outside_single_calls():
                return self._run_unless_vain(inputs)
        # A traced `with` is two plain calls, so an error between them would leave the mode switched.
        except BaseException:
            torch.set_grad_enabled(modes[0])
            for device, is_enabled in zip(_DEVICES, modes[1:], strict=True):
                torch.set_autocast_enabled(device, is_enabled)
            raise
        finally:
            known.indices, running.findings = before

    def _run_unless_vain(self, inputs: tuple[Any, ...]) -> Any:
        """Run the rewritten graph, unless it has made all its rows anyway for a call with as many edges.

        Putting off rows that are made in the end only costs time.
        """
        # Checkpointing runs a call twice, and both passes must run the same code.
        if is_checkpointed():
            return self._rewritten(*inputs)
        indices = sum(inputs[place].numel() for place in self._index_places)
        if indices <= self._most_indices_in_vain:
            return self._as_traced(*inputs)
        gains, rows_made = running.gains, running.rows_made
        out = self._rewritten(*inputs)
        if running.gains == gains and running.rows_made > rows_made:
            self._most_indices_in_vain = indices
        return out


def _code_of(module: GraphModule) -> Callable[..., Any]:
    """The graph as it is now, as a function that later changes to the graph leave alone."""
    module.recompile()
    _ = module.code  # Until this is read, `forward` is a slower stand-in.
    return module.forward


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.trace = graph, Trace(graph)
        self.dead_ends: list[Step] = []  # the steps without a rule that gathered rows come to
        self.waiting: set[Node] = set()  # the nodes that may give edge values
        self.wide: set[Node] = set()  # those of them that come from more than one number for each node

    def rewrite(self) -> bool:
        """Replace nodes by steps, and return whether any of them could use a kernel."""
        chosen = {node: found for node in self.trace.nodes if (found := self._choose_rules(node)) is not None}
        # A step that works in place does so on a copy, unless it is a sum, so it is no longer an edit.
        for node in filter(chosen.get, chosen):
            if operation(node)[1] and (read(SCATTERS, node) is None or self._starts_at_zero(node)):
                self.trace.edits[self.trace.storage(node)].remove(node)
        steps = {node: self._step(node, found) for node, found in chosen.items()}
        orders = {node: memory_order(node) for node in steps}
        if any(list(order) != sorted(order) for order in orders.values()):
            steps = {node: step._replace(memory_order=orders[node]) for node, step in steps.items()}
        has_gathers = any(
            (step.name in SCATTERS or step.name in _SUMS_OF_CHANNELS)
            and step.rules
            and self._reads(node, self.wide)
            for node, step in steps.items()
        )
        self.dead_ends = [s for node, s in steps.items() if not s.rules and self._reads(node, self.wide)]
        outlined = {node: self._outlined(node) for node in self.trace.nodes}
        copied = {node: self._copied(node, step) for node, step in steps.items()}
        exposed = {node: self._exposed(node, step) for node, step in steps.items()}
        for node in self.trace.nodes:
            self._pass_through(node, outlined[node], tidying.outline)
            if (step := steps.get(node)) is not None:
                self._pass_through(node, copied[node], _copy)
                self._pass_through(node, exposed[node], _copy_for_backward)
                if step.starts_at_zero:
                    _leave_unfilled(node.args[0])
                node.kwargs = keywords(node) if step.rules else node.kwargs
                node.op, node.target = "call_function", _named(step.name, step.run)
        return has_gathers

    def _choose_rules(self, node: Node) -> list[rules.Rule] | None:
        """The rules to try, or None to leave the node alone. With an empty list, it is given real tensors."""
        (name, in_place), meets_rows = operation(node), self._reads(node, self.waiting)
        value = _first(example(node))
        fallback: list[rules.Rule] | None = [] if meets_rows and node.op != "output" else None
        if not isinstance(value, Tensor) or value.dtype not in FEATURE_DTYPES:
            return fallback
        if (scatter := read(SCATTERS, node)) is not None:
            is_candidate = scatter.source in self.waiting or self._is_filled(scatter.source, 1, node)
            return [partial(_by_reader, rules.scatter, SCATTERS[name])] if is_candidate else fallback  # type: ignore[index]
        if in_place and not self.trace.is_private_edit(node):
            return fallback
        if (gather := read(GATHERS, node)) is not None and _is_index(gather):
            found: list[rules.Rule] = [partial(_by_reader, rules.gather, GATHERS[name])]  # type: ignore[index]
            is_wide = value.dim() > 1
        else:
            table = (
                [rules.edge_softmax]
                if node.target is tidying.edge_softmax
                else rules.RULES.get(name or "", [])
            )
            found, is_wide = [rule for rule in table if _accepts(rule, node)], self._reads(node, self.wide)
            if not found or not (meets_rows or node.target is tidying.edge_softmax):
                return found if name == "dropout" and found else fallback
        self.waiting.add(node)
        if is_wide:
            self.wide.add(node)
        return found

    def _reads(self, node: Node, among: set[Node]) -> bool:
        return any(
            given in among and not tidying.reads_only_outline(node, given) for given in node.all_input_nodes
        )

    def _outlined(self, node: Node) -> list[Node]:
        return [n for n in node.all_input_nodes if n in self.waiting and tidying.reads_only_outline(node, n)]

    def _copied(self, node: Node, step: Step) -> list[Node]:
        """The operands to copy: those that an edge value or an `Index` keeps, and the program edits later."""
        scatter = read(SCATTERS, node)
        operands = [scatter.index] if scatter is not None and step.rules else []
        operands = node.all_input_nodes if node in self.waiting else operands
        # A view must see the edits of what it views.
        operands = [given for given in operands if self.trace.storage(given) != self.trace.storage(node)]
        return [given for given in operands if self.trace.is_edited_after(given, node)]

    def _exposed(self, node: Node, step: Step) -> list[Node]:
        """The operands that the kernels may save for the backward pass, and the caller edit before it."""
        tensors = [given for given in node.all_input_nodes if isinstance(example(given), Tensor)]
        # Torch's own product saves a factor too, if the other one is trained.
        is_saved_anyway = step.name == "mul" and any(
            example(given).requires_grad for given in tensors if given in self.waiting
        )
        if node not in self.waiting or step.name not in _KEEP_OPERANDS or is_saved_anyway:
            return []
        return [
            given
            for given in tensors
            if self.trace.is_shared(given)
            and example(given).is_floating_point()
            and not isinstance(example(given), torch.nn.Parameter)
        ]

    def _is_filled(self, node: Any, fill: float, moment: Node) -> bool:
        edits = self.trace.edits[self.trace.storage(node)] if isinstance(node, Node) else []
        is_intact = all(self.trace.position[edit] >= self.trace.position[moment] for edit in edits)
        return tidying.fill_of(node) == fill and is_intact

    def _starts_at_zero(self, node: Node) -> bool:
        into = node.args[0] if node.args else None
        return tidying.fill_of(into) == 0 and list(into.users) == [node]  # type: ignore[union-attr]

    def _step(self, node: Node, found: list[rules.Rule]) -> Step:
        (name, in_place), value, trace = operation(node), _first(example(node)), self.trace
        name = name or getattr(node.target, "__name__", "a call")
        function = node.target if callable(node.target) else partial(_call_method, node.target)
        if not found:
            return Step(name, line_of(node), function, (), None, None, f"`{name}` needs a row for each edge")  # type: ignore[arg-type]
        why = self._why_made_at_once(node) if node in self.waiting else None
        scatter = read(SCATTERS, node)
        starts_at_zero = scatter is not None and self._starts_at_zero(node)
        if starts_at_zero or (in_place and scatter is None):
            function = partial(_call_on, Tensor.zero_ if starts_at_zero else Tensor.clone, function)
        action = (
            f"`{name}`" if scatter is None or scatter.reduce == "sum" else f"reducing by {scatter.reduce}"
        )
        return Step(
            name,
            line_of(node),
            function,
            found,
            value.dtype,
            value.device,
            why or f"{action} needs a row for each edge here",
            takes_real_tensors=isinstance(found[0], partial) or name in ("dropout", "edge_softmax"),
            is_made_at_once=why is not None,
            is_operand_shared=any(map(trace.is_shared, node.all_input_nodes[: 1 + (name == "embedding")])),
            is_result_shared=trace.is_shared(node) or trace.is_edited_after(node, node),
            is_view_by_sizes=name not in ("getitem", "select") or not _picks(node.args[1:]),
            is_in_place=in_place,
            starts_at_zero=starts_at_zero,
            sums_ones=scatter is not None and self._is_filled(scatter.source, 1, node),
        )

    def _why_made_at_once(self, node: Node) -> str | None:
        if self.trace.is_edited_after(node, node):
            return "the rows are edited or watched later"
        if self.trace.is_shared(node) and not self._is_replaced_in_place(node):
            return "the rows are returned or stored, or are still needed where tracing stops"
        if any(self.trace.is_interrupted(node, user) for user in node.users):
            return "the rows are used after a change of mode, or a call that cannot be followed"
        return None

    def _is_replaced_in_place(self, node: Node) -> bool:
        """Whether a later step edits these rows. It works on a copy, and only the copy leaves the graph."""
        return any(user.args[:1] == (node,) and self.trace.is_private_edit(user) for user in node.users)

    def _pass_through(self, node: Node, arguments: list[Node], function: Callable[[Any], Any]) -> None:
        for argument in arguments:
            with self.graph.inserting_before(node):
                node.replace_input_with(argument, self.graph.call_function(function, (argument,)))


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, (tuple, list)) and value else value


def _is_index(gather: Any) -> bool:
    index = example(gather.index)
    return _is_integer(index) and isinstance(gather.dim, int) and (gather.is_spread or index.dim() == 1)


def _is_integer(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int64, torch.int32)


def _picks(arguments: tuple[Any, ...]) -> bool:
    """Whether indexing by these may pick or reorder entries, as a tensor, a list or a range does."""
    keys = [key for given in arguments for key in (given if isinstance(given, tuple) else [given])]
    return any(type(example(key)) not in (int, torch.SymInt, slice, NoneType, EllipsisType) for key in keys)


def _accepts(rule: rules.Rule, node: Node) -> bool:
    try:
        return "out" not in node.kwargs and bool(signature(rule).bind(None, *node.args, **keywords(node)))
    except TypeError:
        return False


def _by_reader(rule: rules.Rule, reader: Callable[..., Any], step: Step, *args: Any, **kwargs: Any) -> Any:
    return rule(step, reader(*args, **kwargs))


def _call_method(name: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, name)(*args, **kwargs)


def _call_on(prepare: Any, function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return function(prepare(tensor), *args, **kwargs)


def _copy(value: Any) -> Any:
    return value if isinstance(value, (EdgeValue, tuple)) else value.clone()


def _copy_for_backward(value: Any) -> Any:
    return _copy(value) if torch.is_grad_enabled() else value


def _leave_unfilled(zeros: Any) -> None:
    """The kernels write every row of a sum, so the zeros that it starts from need only give their shape."""
    unfilled = {"new_zeros": "new_empty", torch.zeros: torch.empty, torch.zeros_like: torch.empty_like}
    zeros.target = unfilled.get(zeros.target, zeros.target)


def _named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function under this name, by which the graph's generated code calls it."""
    named = partial(function)
    vars(named).update(__name__=name.replace(" ", "_"), __qualname__=name, __module__=__name__)
    return named
