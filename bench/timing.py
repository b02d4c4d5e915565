"""Timing one call with pytest-benchmark, in a bounded time."""

import time
from collections.abc import Callable
from typing import Any

import torch

from .cases import role_of
from .memory import peak_bytes

# Enough for compiling Triton kernels, capturing a CUDA graph, and the allocator to settle.
OUR_WARM_UPS = 5
# A round holds enough calls to last this long, so that waiting for a GPU at its end adds little.
ROUND_SECONDS = 0.004
SLOW_SECONDS = 1.0


def synchronized_clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_call(
    benchmark: Any,
    call: Callable[[], object],
    check: Callable[[Any], None] | None,
    *,
    peer: str,
    device: str,
    seconds: float,
    warm_ups: int | None = None,
    memory_of: Callable[[], object] | None = None,
) -> dict[str, Any]:
    """Check the first call's result, warm up, and spend about `seconds` on rounds of calls."""
    if warm_ups is None:
        slow_start = device == "cuda" or "compiled" in peer
        warm_ups = OUR_WARM_UPS if role_of(peer) in ("ours", "variant") else 2 if slow_start else 1
    start = synchronized_clock()
    result = call()
    estimate = synchronized_clock() - start
    if check:
        check(result)
    del result
    if benchmark.disabled:
        return {}

    def run() -> None:
        # pytest-benchmark would hold each result during the next call.
        call()

    for _ in range(warm_ups - 1):
        estimate = time_once(run)
    if warm_ups == 1 and estimate < SLOW_SECONDS:
        # Imports and other costs of a first call can make a fast one look slow.
        estimate = time_once(run)
    for _ in range(min(int(seconds / 4 / estimate), 10)):
        estimate = time_once(run)

    iterations = max(1, int(ROUND_SECONDS / estimate))
    fewest = 5 if estimate < SLOW_SECONDS / 20 else 3 if estimate < SLOW_SECONDS else 2
    rounds = max(fewest, int(seconds / (iterations * estimate)))
    if estimate >= SLOW_SECONDS and memory_of is None:
        # Spare a slow contender the extra call: watching its memory does not change its time.
        peak = peak_bytes(lambda: benchmark.pedantic(run, rounds=rounds), device)
    else:
        benchmark.pedantic(run, rounds=rounds, iterations=iterations)
        peak = peak_bytes(memory_of or run, device)
    stats = benchmark.stats.stats
    return {"seconds": stats.median, "spread": stats.iqr, "rounds": stats.rounds, "peak_bytes": peak}


def time_once(call: Callable[[], object]) -> float:
    start = synchronized_clock()
    call()
    return synchronized_clock() - start
