"""What each of torch's operations does to an edge value.

A rule takes its step, and the operation's arguments under torch's names. The operation runs as written if
the rule returns None, as its condition does not hold, or if it has an argument that the rule does not name.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastfagcn.checks import FEATURE_DTYPES, PLAIN_TYPES
from fastfagcn.rewriting import indices, single_calls
from fastfagcn.rewriting.algebra import aligned, projected, scaled, shifted, summed
from fastfagcn.rewriting.edge_values import (
    EdgeValue,
    Gate,
    Given,
    Joined,
    Mapped,
    Product,
    Rows,
    Sum,
    Transposed,
    made,
    with_rows,
)
from fastfagcn.rewriting.findings import note
from fastfagcn.rewriting.indices import Index, find_index
from fastfagcn.rewriting.spellings import Gather, Scatter
from fastfagcn.rewriting.sums import fused_sum

Rule = Callable[..., Any]
RULES: dict[str, list[Rule]] = {}  # An operation's rules are tried in the order in which they stand here.


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for name in names.split():
            RULES.setdefault(name, []).append(function)
        return function

    return register


# Where edge values begin and end.


def gather(step: Any, call: Gather) -> Rows | None:
    """Put off the gather, unless it picks so few rows that working on all the nodes would cost more."""
    base = made(call.input)
    if type(base) not in PLAIN_TYPES or base.dtype not in FEATURE_DTYPES or base.layout is not torch.strided:
        return None
    axis = call.dim % base.dim() - base.dim()
    index = _index(call, axis, base)
    if index is not None and 2 * index.edges >= index.count and base.numel():
        return Rows(base, index, axis, step.is_operand_shared)
    if base.dim() > 1:
        note(False, f"it picks under {indices.FEWEST_EDGES} rows or half of them, or counts from the end")
    return None


def scatter(step: Any, call: Scatter) -> Tensor | None:
    """A sum or a mean for each target runs on the kernels. A sum of ones is the degree, counted once."""
    into, source, axis = made(call.input), call.source, call.dim % call.input.dim() - call.input.dim()
    is_added = call.reduce == "sum" and call.include_self
    if type(into) not in PLAIN_TYPES or not (
        is_added or (step.starts_at_zero and call.reduce in ("sum", "mean"))
    ):
        return None
    if (targets := _index(call, axis, into)) is None or source.shape != with_rows(
        into.shape, axis, targets.edges
    ):
        return None
    out = None
    if isinstance(source, EdgeValue) and source.axis == axis:
        out = fused_sum(source, targets)
    # In 16 bits, the program's own sum of ones would stop growing, and so differ from the degree.
    elif step.sums_ones and into.dim() == 1 and into.itemsize >= 4:
        out = targets.degrees.to(into.dtype, copy=True)
    if out is not None and call.reduce == "mean":
        out = out / (targets.degrees + call.include_self).clamp(min=1).view(-1, *[1] * (-axis - 1))
    if out is None or step.starts_at_zero:
        return out
    return into.add_(out) if step.is_in_place else into + out


def _index(call: Gather | Scatter, axis: int, nodes: Tensor) -> Index | None:
    index = call.index
    # An index that has the result's shape must be one vector, expanded along the other dimensions.
    if call.is_spread:
        steps = with_rows(
            [size > 1 and stride for size, stride in zip(index.shape, index.stride(), strict=True)], axis, 0
        )
        if any(steps) or with_rows(index.shape, axis, 0) != with_rows(nodes.shape, axis, 0):
            return None
        index = index[with_rows([0] * index.dim(), axis, slice(None))]  # type: ignore[arg-type]
    return find_index(index, nodes.shape[axis]) if index.dim() == 1 and index.device == nodes.device else None


def edge_softmax(step: Any, score: Any, dim: int, index: Tensor, nodes: Tensor) -> Gate | None:
    axis = dim % nodes.dim() - nodes.dim()
    if (groups := find_index(index, nodes.shape[axis])) is None:
        return None
    if isinstance(score, Tensor):
        score = Given(score, axis) if type(score) in PLAIN_TYPES and score.numel() else None
    if score is None or score.axis != axis:
        return None
    if isinstance(score, Gate) and score.kind == "leaky_relu":
        return Gate("softmax", score.score, score.slope, groups)
    return Gate("softmax", score, groups=groups)


# Arithmetic.


@rule("to type type_as float double half bfloat16 contiguous cpu cuda")
def cast(step: Any, input: Any, *_: Any, **__: Any) -> EdgeValue | None:
    """Nothing is left to do here, since `Step.run` casts every result to the dtype that was traced."""
    return input if isinstance(input, EdgeValue) and step.device == input.device else None


@rule("mul")
def multiply(step: Any, input: Any, other: Any) -> EdgeValue | None:
    """Put off the product until the sum, unless it is of real numbers for each edge, which gains nothing."""
    if (pair := _operands(step, input, other)) is None:
        return None
    first, second = pair
    if not isinstance(second, EdgeValue):
        return scaled(first, second)
    if _are_alike(first, second):
        return pair[0].computed(pair[0].safe * pair[1].safe)
    product = Product([_unexpanded(first, second), _unexpanded(second, first)])
    is_gated = any(isinstance(part, Gate) for part in product.parts)
    return (
        product if product.width > 1 or is_gated or all(isinstance(p, Rows) for p in product.parts) else None
    )


@rule("add")
def add(step: Any, input: Any, other: Any) -> EdgeValue | None:
    if (pair := _operands(step, input, other)) is None:
        return None
    if _are_alike(*pair):
        return pair[0].computed(pair[0].safe + pair[1].safe)
    return Sum(pair) if isinstance(pair[1], EdgeValue) else shifted(*pair)


def _are_alike(first: Any, second: Any) -> bool:
    are_rows = isinstance(first, Rows) and isinstance(second, Rows)
    return are_rows and first.index is second.index and first.width == second.width


def _unexpanded(factor: EdgeValue, other: EdgeValue) -> EdgeValue:
    """Weights that were expanded to the shape of their rows, as the single numbers that they are."""
    if isinstance(factor, Given) and factor.shape == other.shape and factor.axis != -1:
        return Given(factor.made()[..., :1], factor.axis) if factor.made().stride(-1) == 0 else factor
    return factor


def _operands(step: Any, *operands: Any) -> list[Any] | None:
    """In the result's dtype, with an edge value first."""
    if (pair := aligned(operands)) is None:
        return None
    for place, operand in enumerate(pair):
        if isinstance(operand, (EdgeValue, Tensor)) and operand.dtype is not step.dtype:
            if isinstance(operand, EdgeValue):
                pair[place] = operand.cast(step.dtype)
            elif operand.dim():
                pair[place] = operand.to(step.dtype)
    return pair if isinstance(pair[0], EdgeValue) else pair[::-1]


@rule("neg")
def negate(step: Any, input: Any) -> Any:
    return scaled(input, -1) if isinstance(input, EdgeValue) else -input


@rule("sub")
def subtract(step: Any, input: Any, other: Any) -> EdgeValue | None:
    """Add the negative. Integer tensors are left to torch, as an unsigned one has no negative."""
    if isinstance(other, Tensor) and not other.is_floating_point():
        return None
    return add(step, input, negate(step, other))


@rule("rsub")
def subtract_from(step: Any, input: Any, other: Any) -> EdgeValue | None:
    return subtract(step, other, input)


@rule("div")
def divide(step: Any, input: Any, other: Any) -> EdgeValue | None:
    """A narrower divisor becomes a factor, if its inverse and that one's gradient are in range."""
    if (
        not isinstance(input, EdgeValue)
        or step.dtype.itemsize < 4
        or (pair := _operands(step, input, other)) is None
    ):
        return None
    input, other = pair
    if not isinstance(other, (EdgeValue, Tensor)):
        return scaled(input, 1 / other) if other else None
    if isinstance(other, EdgeValue) and other.width >= input.width:
        return None
    divisor = (other.safe if isinstance(other, Rows) else made(other)).to(step.dtype)
    if not divisor.detach().abs().min() > math.sqrt(torch.finfo(step.dtype).tiny):
        return None
    if isinstance(other, Tensor):
        return scaled(input, 1 / divisor)
    return Product(
        [input, other.computed(1 / divisor) if isinstance(other, Rows) else Given(1 / divisor, other.axis)]
    )


@rule("cat")
def join(step: Any, tensors: Any, dim: int = 0) -> Joined | None:
    parts = aligned(tensors)
    if parts is None or not all(isinstance(part, EdgeValue) for part in parts):
        return None
    is_last = dim in (-1, len(parts[0].shape) - 1) and parts[0].axis != -1
    return Joined([part.cast(step.dtype) for part in parts]) if is_last else None


@rule("hstack column_stack")
def join_columns(step: Any, tensors: Any) -> Joined | None:
    return join(step, tensors, 1) if all(len(part.shape) == 2 for part in tensors) else None


# Linear maps and sums over channels.


@rule("linear")
def linear(step: Any, input: Any, weight: Any, bias: Any = None) -> EdgeValue | None:
    if type(weight) not in PLAIN_TYPES or weight.layout is not torch.strided or weight.dim() > 2:
        return None
    if not isinstance(input, EdgeValue) or input.axis == -1 or not weight.numel():
        return None
    if bias is not None and (
        type(bias) not in PLAIN_TYPES or bias.shape != weight.shape[:-1] or weight.dim() < 2
    ):
        return None
    if weight.dim() == 2:
        return projected(input, weight, bias, step.dtype)
    return projected(input, weight[None], None, step.dtype).reshaped(input.shape[:-1], input.axis + 1)


@rule("matmul mm mv")
def times_matrix(step: Any, input: Any, other: Any) -> EdgeValue | None:
    return linear(step, input, other.t()) if isinstance(other, Tensor) and other.dim() <= 2 else None


@rule("matmul mm")
def matrix_times(step: Any, input: Any, other: Any) -> EdgeValue | None:
    """`a @ rows.t()` gives the same scores as `rows @ a`, laid out as a row."""
    is_one_row = isinstance(input, Tensor) and input.shape[:-1] in ((), (1,))
    if not (is_one_row and isinstance(other, Transposed)):
        return None
    scores = linear(step, other.inner, input)
    return scores and scores.reshaped((*input.shape[:-1], other.edges), -1)


@rule("addmm")
def biased_product(step: Any, input: Any, mat1: Any, mat2: Any) -> EdgeValue | None:
    return linear(step, mat1, mat2.t(), input) if isinstance(mat2, Tensor) else None


@rule("sum mean")
def sum_of_channels(step: Any, input: Any, dim: Any = None, keepdim: bool = False) -> EdgeValue | None:
    """Over the last dimension it may be a dot product. Over another, it can follow the sum over the edges."""
    if (dims := _channel_dims(input, dim)) is None or isinstance(input, Rows):
        return None
    shape = [1 if at in dims else input.shape[at] for at in range(-len(input.shape), 0)]
    if dims != [-1] or (out := summed(input)) is None:
        function = getattr(torch, step.name)
        out = Mapped(input, lambda rows: function(rows, dims, True).to(rows.dtype), tuple(shape), input.axis)
    elif step.name == "mean":
        out = scaled(out, 1 / input.shape[-1])
    if keepdim:
        return out
    kept = tuple(shape[at] for at in range(-len(shape), 0) if at not in dims)
    return out.reshaped(kept, input.axis + sum(at > input.axis for at in dims))


def _channel_dims(value: Any, dim: Any) -> list[int] | None:
    """The given dimensions, counted from the end. None if they include the edges."""
    dims = [dim] if isinstance(dim, int) else dim
    if not isinstance(value, EdgeValue) or not isinstance(dims, (list, tuple)) or not dims:
        return None
    dims = [at % len(value.shape) - len(value.shape) for at in dims]
    return None if value.axis in dims else dims


@rule("vecdot")
def dot(step: Any, x: Any, y: Any, dim: int = -1) -> EdgeValue | None:
    return _total(step, multiply(step, x, y), dim)


def _total(step: Any, value: EdgeValue | None, dim: Any) -> EdgeValue | None:
    step = step._replace(name="sum", as_written=torch.sum)
    return sum_of_channels(step, value, dim) or reduce_nodes(step, value, dim)


@rule("cosine_similarity")
def cosine(step: Any, x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> EdgeValue | None:
    if not all(isinstance(x, Rows) and x.shape == x1.shape and _channel_dims(x, dim) for x in (x1, x2)):
        return None
    return dot(step, *(x.computed(_unit_rows(x.safe, dim, eps)) for x in (x1, x2)), dim)


def _unit_rows(nodes: Tensor, dim: int, eps: float) -> Tensor:
    """As in torch's cosine, a norm that is raised to `eps` still has its gradient."""
    norms = torch.linalg.vector_norm(nodes, dim=dim, keepdim=True)
    return nodes / (norms + (norms.clamp(min=eps) - norms).detach())


@rule("einsum")
def einsum(step: Any, equation: Any, *operands: Any) -> EdgeValue | None:
    """A product of two operands, summed over its last dimension or not at all, or a product with a matrix."""
    inputs, _, result = str(equation).replace(" ", "").partition("->")
    names = inputs.split(",")
    if len(operands) != 2 or not result or "." in inputs or any(len({*name}) < len(name) for name in names):
        return None
    if (out := _einsum_with_matrix(step, names, result, *operands)) is not None:
        return out
    letters, factors = result + "".join(sorted({*names[0], *names[1]} - {*result})), []
    for name, operand in zip(names, operands, strict=True):
        if [letter for letter in letters if letter in name] != [*name]:  # It would have to be transposed.
            return None
        shape = tuple(operand.shape[name.index(letter)] if letter in name else 1 for letter in letters)
        is_real = isinstance(operand, Tensor)
        axis = 0 if is_real else letters.index(name[operand.axis]) - len(letters)
        factors.append(operand.reshape(shape) if is_real else operand.reshaped(shape, axis))
    if not (dims := list(range(len(result) - len(letters), 0))):
        return multiply(step, *factors)
    if len(letters) > max(map(len, names)):  # The product would be larger than either operand.
        return None
    return _total(step, multiply(step, *factors), dims)


def _einsum_with_matrix(
    step: Any, names: list[str], result: str, input: Any, matrix: Any
) -> EdgeValue | None:
    inner, outer = names[0][-1], result[-1]
    if names[0][:-1] != result[:-1] or inner == outer or not isinstance(matrix, Tensor):
        return None
    if (
        names[1] not in (inner + outer, outer + inner)
        or matrix.shape[names[1].index(inner)] != input.shape[-1]
    ):
        return None
    return linear(step, input, matrix if names[1][0] == outer else matrix.t())


# Gates and dropout.


@rule("tanh sigmoid relu")
def gate(step: Any, input: Any, inplace: bool = False) -> Gate | None:
    return Gate(step.name, input) if isinstance(input, Sum) else None


@rule("leaky_relu")
def leaky_relu(step: Any, input: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Gate | None:
    is_kept = isinstance(input, Sum) and isinstance(negative_slope, float) and abs(negative_slope) < 1
    return Gate(step.name, input, negative_slope) if is_kept else None


@rule("dropout")
def dropout(step: Any, input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """A gate stays fused, and its mask becomes the edges' weights."""
    if p == 0 or (not training and 0 <= p <= 1):
        return input
    if isinstance(input, EdgeValue) and input.width == 1:
        ones = torch.ones(input.shape, dtype=input.dtype, device=input.device)
        return Product([input, Given(single_calls.dropout(ones, p, training, step.line), input.axis)])
    return single_calls.dropout(made(input), p, training, step.line)


# Shapes.


@rule("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze getitem select")
def reshape(step: Any, input: Any, *arguments: Any, **options: Any) -> Any:
    """Any view that keeps every number in its order, and the edges in a dimension of their own."""
    if isinstance(input, tuple):  # the result of a split
        return input[arguments[0]]
    if not isinstance(input, EdgeValue) or step.dtype is not input.dtype or not step.is_view_by_sizes:
        return None
    shape = tuple(step.on_outlines(input, *arguments, **options).shape)
    if math.prod(shape) != input.edges * input.width:
        return None
    before = math.prod(input.shape[: input.axis])
    for axis in range(-len(shape), 0):
        if shape[axis] == input.edges and math.prod(shape[:axis]) == before:
            return input.reshaped(shape, axis)
    return None


@rule("getitem select chunk split unbind transpose permute movedim t")
def view_of_nodes(step: Any, input: Any, *arguments: Any, **options: Any) -> Any:
    """Any other view of rows is the same view of the nodes, if it takes every edge in its turn."""
    if not isinstance(input, Rows) or not step.is_view_by_sizes:
        return None
    # Only the edges have a stride in this probe, which shows where they go.
    strides = with_rows([0] * len(input.shape), input.axis, 1)
    probes = step.as_written(torch.empty_strided(input.shape, strides, device="meta"), *arguments, **options)
    axes = []
    for probe in probes if isinstance(probes, tuple) else [probes]:
        found = [
            at for at in range(-probe.dim(), 0) if probe.stride(at) == 1 and probe.shape[at] == input.edges
        ]
        if len(found) != 1 or not probe.numel():
            return None
        axes += found
    views = step.as_written(input.base, *arguments, **options)
    pairs = list(zip(views if isinstance(views, tuple) else [views], axes, strict=False))
    if any(view.shape[axis] != input.index.count for view, axis in pairs):
        return None
    rows = tuple(input.viewed(view, axis) for view, axis in pairs)
    return rows if isinstance(views, tuple) else rows[0]


@rule("t transpose")
def transpose(step: Any, input: Any, dim0: int = 0, dim1: int = 1) -> Transposed | None:
    is_matrix = isinstance(input, EdgeValue) and len(input.shape) == 2 and input.axis == -2
    return Transposed(input) if is_matrix and (dim0 - dim1) % 2 else None


# Functions of one row at a time.


@rule("add sub div rtruediv reciprocal pow square sqrt rsqrt exp log log1p sin cos abs sign clone detach")
@rule("clamp clamp_max clamp_min clip maximum minimum nan_to_num")
@rule("relu relu6 leaky_relu elu selu gelu silu mish softplus sigmoid logsigmoid tanh hardtanh")
def elementwise(step: Any, *arguments: Any, **options: Any) -> Rows | None:
    """A function of one end's rows and of constants is computed for each node."""
    operands = aligned([*arguments, *options.values()])
    values = [operand for operand in operands or () if isinstance(operand, EdgeValue)]
    if not values or not all(isinstance(v, Rows) and v.index is values[0].index for v in values):  # type: ignore[attr-defined]
        return None
    nodes = [operand.safe if isinstance(operand, Rows) else operand for operand in operands]  # type: ignore[union-attr]
    options = dict(zip(options, nodes[len(arguments) :], strict=True))
    return values[0].computed(step.as_written(*nodes[: len(arguments)], **options))  # type: ignore[attr-defined]


@rule("sum mean amax amin logsumexp softmax log_softmax")
def reduce_nodes(step: Any, input: Any, dim: Any = None, *arguments: Any, **options: Any) -> Rows | None:
    return _across_channels(input, dim, lambda nodes: step.as_written(nodes, dim, *arguments, **options))


@rule("norm vector_norm normalize")
def norm(step: Any, input: Any, *arguments: Any, **options: Any) -> Rows | None:
    dim = arguments[1] if len(arguments) > 1 else options.get("dim", 1 if step.name == "normalize" else None)
    return _across_channels(input, dim, lambda nodes: step.as_written(nodes, *arguments, **options))


@rule("layer_norm rms_norm")
def layer_norm(step: Any, input: Any, normalized_shape: Any, *arguments: Any, **options: Any) -> Rows | None:
    dims = list(range(-len(normalized_shape), 0))
    rest, options = (
        made((normalized_shape, *arguments)),
        {name: made(value) for name, value in options.items()},
    )
    return _across_channels(input, dims, lambda nodes: step.as_written(nodes, *rest, **options))


def _across_channels(input: Any, dim: Any, function: Callable[[Tensor], Tensor]) -> Rows | None:
    if not isinstance(input, Rows) or (dims := _channel_dims(input, dim)) is None:
        return None
    nodes = function(input.safe)
    removed = sum(at > input.axis for at in dims) if nodes.dim() < len(input.shape) else 0
    return input.computed(nodes, input.axis + removed)
