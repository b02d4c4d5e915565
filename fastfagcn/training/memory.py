"""How much memory training needs, and what to try when there is too little."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from scipy import sparse

from fastfagcn.data import Dataset
from fastfagcn.training import ranks
from fastfagcn.training.features import is_mostly_zero
from fastfagcn.training.settings import Settings

_FLOAT = 4
# Hidden-sized tensors alive at the peak of a step: some for the model as a whole, and some for each layer.
_TENSORS = {"fagcn": (6, 2), "recompute": (7, 1), "sata": (14, 16)}
# Weights, their gradients, Adam's two moments and the best weights so far.
_WEIGHT_COPIES = 5


def estimate_memory(dataset: Dataset, settings: Settings) -> int:
    """Roughly the peak bytes of full-graph training on one device, data included."""
    nodes, edges, x = dataset.num_nodes, dataset.num_edges, dataset.x
    if x is None:
        features = 0
    elif is_mostly_zero(x):
        features = 32 * (x.nnz if sparse.issparse(x) else int((x != 0).sum()))
    else:
        features = 2 * _FLOAT * nodes * dataset.num_features
    fixed, per_layer = _TENSORS["recompute" if settings.recompute else settings.model]
    hidden = (fixed + per_layer * settings.layers) * settings.hidden
    activations = _FLOAT * nodes * (hidden + 3 * dataset.num_classes)
    graph = edges * (20 if settings.model == "fagcn" else 40 + 24 * settings.layers)
    weights = _WEIGHT_COPIES * _FLOAT * settings.hidden * (dataset.num_features + dataset.num_classes)
    return features + activations + graph + weights


def device_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def format_bytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"


def next_option(settings: Settings) -> str:
    """The next way to save memory, after those that the settings already use."""
    if settings.model == "sata":
        return "try --precision bfloat16, a smaller --hidden, or --model fagcn with --batch-size"
    if settings.batch_size is not None:
        return (
            "try a smaller --batch-size or --fanout, and map the features from disk with `fastfagcn prepare`"
        )
    more_ranks = "more ranks" if ranks.world_size() > 1 else "several devices with torchrun"
    sampling = f"mini-batches (--batch-size 1024 --fanout {','.join(['10'] * settings.layers)})"
    options = f"{sampling}, or {more_ranks}"
    return f"try {options}" if settings.recompute else f"try --recompute, then {options}"


def check_fits(dataset: Dataset, settings: Settings, device: torch.device) -> None:
    """Refuse what cannot fit, since on a CPU the system would kill the process without a word."""
    if settings.batch_size is not None or ranks.world_size() > 1:
        return
    needed, total = estimate_memory(dataset, settings), device_memory(device)
    if needed > total:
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
