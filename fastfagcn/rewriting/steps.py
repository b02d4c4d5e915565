"""One operation of a rewritten graph, as it runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fastfagcn.rewriting.edge_values import EdgeValue, has_edge_values, made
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

    def run(self, *args: Any, **kwargs: Any) -> Any:
        running.step = self
        for rule in (
            self.rules if self.takes_real_tensors or has_edge_values([*args, *kwargs.values()]) else ()
        ):
            try:
                out = rule(self, *args, **kwargs)
            except (IndexError, TypeError, ValueError) as error:
                # If the program is at fault, running the operation as written raises torch's own error.
                note(False, f"the kernels refuse `{self.name}`: {error}")
                break
            if out is not None:
                out = out.cast(self.dtype) if isinstance(out, EdgeValue) else out
                return made(out) if self.is_made_at_once else out
        return self.as_written(*made(args), **{name: made(value) for name, value in kwargs.items()})

    def on_outlines(self, *args: Any, **kwargs: Any) -> Any:
        return self.as_written(*map(outline, args), **kwargs)
