"""How much memory training needs, and what to try when there is too little."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastfagcn.data import Dataset
from fastfagcn.host_memory import format_bytes, machine_memory
from fastfagcn.sampling.model_input import count_nonzeros, is_mostly_zero
from fastfagcn.training import ranks
from fastfagcn.training.models import MODELS
from fastfagcn.training.settings import Settings

_FLOAT_BYTES = 4
# The counts below are fitted to measured peaks.
# Bytes for each given edge, while the graph is prepared and afterwards, by whether the edges are symmetric.
_EDGE_BYTES = {True: (32, 12), False: (64, 24)}
# Bytes for each non-zero of sparse features, which are stored as a graph.
_NONZERO_BYTES = 56
# Weights, their gradients, Adam's two moments and the best weights so far.
_WEIGHT_COPIES = 5
# The estimate may be too high, and must not turn away what would fit.
_REFUSAL_MARGIN = 1.3


def estimate_memory(dataset: Dataset, settings: Settings, *, symmetric: bool = True) -> int:
    """Roughly the peak bytes of full-graph training on one device, data included.

    Edges that are not `symmetric` double when the graph is made undirected.
    """
    nodes, edges, x = dataset.num_nodes, dataset.num_edges, dataset.x
    kind, features, dropped = settings.kind, 0, 0
    if x is not None and kind.is_built_in and is_mostly_zero(x):  # The user's own model gets dense features.
        features = _NONZERO_BYTES * count_nonzeros(x)
    elif x is not None:
        features = _FLOAT_BYTES * nodes * dataset.num_features
        dropped = features if settings.dropout else 0
    held = kind.footprint(settings)
    row = held.hidden_tensors * settings.hidden + held.class_tensors * dataset.num_classes
    activations = dropped + _FLOAT_BYTES * nodes * row
    preparing, per_edge = _EDGE_BYTES[symmetric] if held.graphs else (0, 0)
    weights = _WEIGHT_COPIES * _FLOAT_BYTES * settings.hidden * (dataset.num_features + dataset.num_classes)
    return features + max(preparing * edges, held.graphs * per_edge * edges + activations + weights)


def device_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return machine_memory()


def memory_advice(settings: Settings) -> str:
    """The next way to save memory, after those that the settings already use."""
    kind = settings.kind
    if not kind.can_sample:
        smaller = "a smaller --hidden" if kind.is_built_in else "a smaller model"
        sampled = next(name for name, other in MODELS.items() if other.can_sample)
        return f"try --precision bfloat16, {smaller}, or --model {sampled} with --batch-size"
    if settings.batch_size is not None:
        return (
            "try a smaller --batch-size or --fanout, and map the features from disk with `fastfagcn prepare`"
        )
    more_ranks = "more ranks" if ranks.world_size() > 1 else "several devices with torchrun"
    options = f"mini-batches (--batch-size with --fanout), or {more_ranks}"
    may_recompute = kind.can_recompute and not settings.recompute
    return f"try --recompute, then {options}" if may_recompute else f"try {options}"


def check_fits(dataset: Dataset, settings: Settings, device: torch.device) -> None:
    """Refuse what cannot fit, since on a CPU the system would kill the process without a word."""
    if settings.batch_size is not None or ranks.world_size() > 1:
        return
    needed, total = estimate_memory(dataset, settings), device_memory(device)
    if needed > _REFUSAL_MARGIN * total:
        raise MemoryError(f"training needs about {format_bytes(needed)} of its {format_bytes(total)}")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # torch has no exception class for a failed allocation on the CPU.
    return isinstance(error, RuntimeError) and ("allocate memory" in str(error) or "bad_alloc" in str(error))


@contextmanager
def advising_on_memory(device: torch.device, advice: str) -> Iterator[None]:
    """Turn any allocator's failure into a MemoryError that says what to try next."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        detail = f" ({error})" if isinstance(error, MemoryError) and str(error) else ""
        raise MemoryError(f"out of memory on {device}{detail}: {advice}") from error
