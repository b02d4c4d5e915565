"""Timing one call with pytest-benchmark, in a bounded time."""

import time
from collections.abc import Callable
from typing import Any

import torch

from bench.cases import role_of
from bench.memory import peak_bytes

# A Graph picks its visiting order during its first few uses.
OUR_WARM_UPS = 5
# A round holds enough calls to last this long, so that waiting for a GPU at its end adds little.
ROUND_SECONDS = 0.004
SLOW_SECONDS = 0.25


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
    for _ in range(warm_ups - 1):
        estimate = _seconds_of(call)
    if SLOW_SECONDS <= estimate < 4 * SLOW_SECONDS and warm_ups == 1:
        # Imports and other costs of a first call can make a fast one look slow.
        estimate = _seconds_of(call)

    if estimate >= SLOW_SECONDS:
        # Spare a slow contender the extra call: watching its memory does not change its time.
        rounds = max(2 if estimate > 4 * SLOW_SECONDS else 3, int(seconds / estimate))
        peak = peak_bytes(lambda: benchmark.pedantic(call, rounds=rounds), device)
    else:
        peak = peak_bytes(call, device)
        estimate = min(estimate, _seconds_of(call))
        iterations = max(1, int(ROUND_SECONDS / estimate))
        rounds = max(3 if estimate > 0.05 else 5, int(seconds / (iterations * estimate)))
        benchmark.pedantic(call, rounds=rounds, iterations=iterations)
    stats = benchmark.stats.stats
    return {"seconds": stats.median, "spread": stats.iqr, "rounds": stats.rounds, "peak_bytes": peak}


def _seconds_of(call: Callable[[], object]) -> float:
    start = synchronized_clock()
    call()
    return synchronized_clock() - start
