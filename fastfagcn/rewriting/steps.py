"""One operation of a rewritten graph, as it runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfagcn.rewriting.edge_values import EdgeValue, Given, Mapped, has_edge_values, made
from fastfagcn.rewriting.findings import note, running
from fastfagcn.rewriting.rules import Rule
from fastfagcn.rewriting.tidying import outline


class Step(NamedTuple):
    """The rules that may apply to an operation, and what the trace showed about it."""

    name: str
    line: str
    as_written: Callable[..., Any]
    rules: Sequence[Rule]
    dtype: torch.dtype
    device: torch.device
    why_rows_are_made: str
    # Whether the rules apply even if no argument is an edge value, as at a gather.
    takes_real_tensors: bool = False
    is_made_at_once: bool = False
    is_operand_shared: bool = False  # whether the program may edit it before the backward pass
    is_result_shared: bool = False
    is_view_by_sizes: bool = True  # as opposed to picking by a tensor or a list
    is_in_place: bool = False
    starts_at_zero: bool = False
    sums_ones: bool = False
    memory_order: tuple[int, ...] = ()  # of the traced result, if anything in the graph is transposed

    def run(self, *args: Any, **kwargs: Any) -> Any:
        running.step, given = self, [*args, *kwargs.values()]
        out = self._by_rules(args, kwargs) if self.takes_real_tensors or has_edge_values(given) else None
        if out is None:
            out = self.as_written(*made(args), **{name: made(value) for name, value in kwargs.items()})
        elif self.is_made_at_once:
            # The program may edit this tensor, so it must share no memory with a value that still waits.
            is_borrowed = isinstance(out, (Given, Mapped)) or any(out is value for value in given)
            out = out.made().clone() if is_borrowed and isinstance(out, EdgeValue) else made(out)
        return _in_order(out, self.memory_order) if self.memory_order and isinstance(out, Tensor) else out

    def _by_rules(self, args: Any, kwargs: Any) -> Any:
        for rule in self.rules:
            try:
                out = rule(self, *args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except (IndexError, RuntimeError, TypeError, ValueError) as error:
                # If the program is at fault, running the operation as written raises torch's own error.
                note(False, f"the kernels refuse `{self.name}`: {error}")
                break
            if out is not None:
                return out.cast(self.dtype) if isinstance(out, EdgeValue) else out
        return None

    def on_outlines(self, *args: Any, **kwargs: Any) -> Any:
        return self.as_written(*map(outline, args), **kwargs)


def _in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """Give a result the layout that it had as written, on which a later `view` may depend."""
    strides = [tensor.stride(dim) for dim in order if tensor.shape[dim] > 1 and tensor.stride(dim)]
    if strides == sorted(strides, reverse=True):
        return tensor
    return tensor.permute(order).contiguous().movedim(tuple(range(len(order))), order)
