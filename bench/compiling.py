"""`torch.compile` with the settings that serve a peer best."""

from collections.abc import Callable


def compiled(function: Callable, device: str) -> Callable:
    """Specialised to each graph on a GPU. On a CPU that gains nothing, so one compilation serves all."""
    import torch._dynamo

    # Past this limit the function would quietly run uncompiled.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    # Launch settings are chosen afresh: those from processes that shared the GPU to fill the cache are noise.
    options = {"autotune_local_cache": False}
    return torch.compile(function, dynamic=device == "cpu", fullgraph=True, options=options)
