"""The bare gather of a GPU, where `embedding_bag` loads one element a thread and so is no limit."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["num_rows", "num_edges", "run"])
def sum_runs_kernel(
    x, sources, out, num_rows, num_edges, run, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    ends = tl.minimum((rows + 1) * run, num_edges)
    step = 0
    while step < run:
        for ahead in tl.static_range(4):
            edges = rows * run + step + ahead
            live = edges < ends
            source = tl.load(sources + edges, live, other=0).to(tl.int64)
            mask = live[:, None] & (columns < WIDTH)
            total += tl.load(x + source[:, None] * WIDTH + columns, mask, other=0).to(tl.float32)
        step += 4
    tl.store(out + rows[:, None] * WIDTH + columns, total, (rows[:, None] < num_rows) & (columns < WIDTH))


def sum_runs(x: Tensor, sources: Tensor, run: int) -> Tensor:
    """Row i of the result sums the rows `sources[i * run : (i + 1) * run]` of x."""
    out = torch.empty_like(x)
    num_rows, width = x.shape
    columns = triton.next_power_of_2(width)
    # 16 bytes for each of a program's 128 threads.
    rows = max(1, 2048 // (columns * x.element_size()))
    grid = (triton.cdiv(num_rows, rows),)
    sum_runs_kernel[grid](x, sources, out, num_rows, len(sources), run, width, columns, rows)
    return out
