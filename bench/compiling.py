"""`torch.compile` with the settings that serve a peer best."""

from collections.abc import Callable
from typing import Any

import torch._dynamo

# On a CPU, a scatter is fused only into code for one thread, which can beat many threads several times over.
ONE_THREAD = ", 1 thread"


def compiled(function: Callable, device: str, *, one_thread: bool = False) -> Callable:
    """Compiled anew for each size, which gives faster code than dynamic shapes do."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    options: dict[str, Any]
    if device == "cuda":
        # Launch settings are chosen afresh: processes that share the GPU to fill the cache choose badly.
        options = {"autotune_local_cache": False}
    else:
        options = {"cpp.threads": 1} if one_thread else {}
    return torch.compile(function, dynamic=False, fullgraph=True, options=options)


def as_named(function: Callable, peer: str, device: str) -> Callable:
    """The function compiled or not, as the name of the peer says."""
    return compiled(function, device, one_thread=ONE_THREAD in peer) if "compiled" in peer else function
