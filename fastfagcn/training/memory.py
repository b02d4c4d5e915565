"""How much memory training needs, and what to try when there is too little."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import NamedTuple

import torch
from scipy import sparse

from fastfagcn.data import Dataset
from fastfagcn.host_memory import format_bytes, host_memory, local_ranks, machine_memory
from fastfagcn.sampling.model_input import count_nonzeros, is_mostly_zero
from fastfagcn.sampling.sampler import MiniBatch
from fastfagcn.training import ranks
from fastfagcn.training.models import MODELS
from fastfagcn.training.outline import model_outline
from fastfagcn.training.settings import Settings

_FLOAT_BYTES = 4
# The counts below are fitted to measured peaks.
# Bytes for each given edge, while the graph is prepared and afterwards, by whether the edges are symmetric.
_EDGE_BYTES = {True: (32, 12), False: (64, 24)}
# Bytes for each non-zero of sparse features, which are stored as a graph.
_NONZERO_BYTES = 56
# Weights, their gradients, Adam's two moments, the best weights so far, and the temporaries of a step.
_WEIGHT_COPIES = 7
# Bytes for each column while its scaling is fitted and stored.
_COLUMN_BYTES = 100
# The estimate may be too high, and must not turn away what would fit.
_REFUSAL_MARGIN = 1.3
# The estimate may also be too low, so a model that the user did not ask for is tried only within this share
# of the memory.
_OPTIONAL_SHARE = 0.5
# Bytes for each given edge that has a weight, while the directions are merged and afterwards.
_WEIGHT_BYTES = (48, 16)
# Only torch's GPU allocator has an exception class. These are the words of the CPU's allocator, of C++, of
# the CUDA runtime, and of libraries such as cuBLAS.
_FAILED_ALLOCATION = re.compile("allocate memory|bad_alloc|out of memory|STATUS_ALLOC_FAILED")


class AdvisedMemoryError(MemoryError):
    """Its message already says what to try."""


def estimate_memory(dataset: Dataset, settings: Settings, *, symmetric: bool = True) -> int:
    """Roughly the peak bytes of full-graph training on one device, data included.

    Edges that are not `symmetric` double when the graph is made undirected.
    """
    return _graph_bytes(dataset, settings, symmetric) + _weight_bytes(dataset, settings)


def _graph_bytes(dataset: Dataset, settings: Settings, symmetric: bool) -> int:
    held, edges = settings.kind.footprint(settings), dataset.num_edges
    preparing, per_edge = _EDGE_BYTES[symmetric] if held.graphs else (0, 0)
    # A directed model's graph is prepared as one with weights is.
    if (dataset.edge_weight is not None and not settings.kind.ignores_weights) or settings.as_dict().get(
        "directed"
    ):
        preparing, per_edge = (
            plain + more for plain, more in zip((preparing, per_edge), _WEIGHT_BYTES, strict=True)
        )
    # The user's own model gets dense features.
    features = _feature_bytes(dataset, settings, may_be_sparse=settings.kind.is_built_in)
    activations = features.dropped + dataset.num_nodes * _activation_bytes(dataset, settings)
    return features.held + max(preparing * edges, held.graphs * per_edge * edges + activations)


def _batch_bytes(dataset: Dataset, settings: Settings, batch: MiniBatch) -> int:
    """The whole graph and its features are not counted, as they may lie on disk."""
    # A batch of a dense matrix stays dense. Counting its non-zeros would also read the whole file.
    all_features = _feature_bytes(dataset, settings, may_be_sparse=sparse.issparse(dataset.x))
    features = sum(all_features) * len(batch.nodes) // dataset.num_nodes
    rows = fmean([len(batch.nodes), *(graph.num_targets for graph in batch.graphs)])
    graphs = sum(graph.nbytes for graph in batch.graphs)
    return features + graphs + int(rows * _activation_bytes(dataset, settings))


class _FeatureBytes(NamedTuple):
    """Of all nodes' features, and of their copy after dropout."""

    held: int
    dropped: int = 0


def _feature_bytes(dataset: Dataset, settings: Settings, *, may_be_sparse: bool) -> _FeatureBytes:
    if dataset.x is not None and may_be_sparse and is_mostly_zero(dataset.x):
        return _FeatureBytes(_NONZERO_BYTES * count_nonzeros(dataset.x))
    dense = _FLOAT_BYTES * dataset.num_nodes * dataset.num_features
    return _FeatureBytes(dense, dense if settings.dropout else 0)


def _activation_bytes(dataset: Dataset, settings: Settings) -> int:
    """For each node."""
    held = settings.kind.footprint(settings)
    return _FLOAT_BYTES * (held.hidden_tensors * settings.hidden + held.class_tensors * dataset.num_classes)


def _weight_bytes(dataset: Dataset, settings: Settings) -> int:
    """The weights with the optimizer's state, and the features' scaling."""
    scaling = 0 if settings.scaling in ("none", "rows") else _COLUMN_BYTES * dataset.num_features
    if not settings.kind.is_built_in:
        return scaling
    sizes = (max(size, 1) for size in (dataset.num_nodes, dataset.num_features, dataset.num_classes))
    model = model_outline(settings, *sizes)
    return scaling + _WEIGHT_COPIES * sum(weight.nbytes for weight in model.parameters())


def device_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return machine_memory()


def _usable_memory(device: torch.device) -> int:
    """On a GPU, what other programs and this one's tensors have left free."""
    if device.type != "cuda":
        return device_memory(device)
    try:
        free, _ = torch.cuda.mem_get_info(device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return 0  # There is not even room for the CUDA context that the question needs.
    # The driver counts torch's cache as used, but new tensors can have it.
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def memory_advice(settings: Settings) -> str:
    """The next way to save memory, after those that the settings already use."""
    kind = settings.kind
    if not kind.is_layered:
        smaller = "a smaller --hidden" if kind.is_built_in else "a smaller model"
        sampled = next(name for name, other in MODELS.items() if other.is_layered)
        return f"try --precision bfloat16, {smaller}, or --model {sampled} with --batch-size"
    if settings.batch_size is not None:
        smaller = "a smaller --batch-size, --fanout or --hidden"
        return f"try {smaller}, and map the features from disk with `fastfagcn prepare`"
    more_ranks = "more ranks" if ranks.world_size() > 1 else "several devices with torchrun"
    options = "mini-batches (--batch-size with --fanout)" + f", or {more_ranks}" * kind.is_divisible
    may_recompute = kind.can_recompute and not settings.recompute
    return f"try --recompute, then {options}" if may_recompute else f"try {options}"


def _data_bytes(dataset: Dataset, settings: Settings, batch: MiniBatch | None, symmetric: bool) -> int:
    """For each rank. With mini-batches there is nothing to count until there is a `batch` to measure."""
    if batch is not None:
        return _batch_bytes(dataset, settings, batch)
    return 0 if settings.batch_size else _graph_bytes(dataset, settings, symmetric) // ranks.world_size()


def has_room(
    dataset: Dataset, settings: Settings, device: torch.device, batch: MiniBatch | None = None
) -> bool:
    """Whether a trial fits with ease, beside the data as it was read, which the next trial needs again."""
    needed = _weight_bytes(dataset, settings) + _data_bytes(dataset, settings, batch, symmetric=False)
    if device.type == "cuda":
        return needed <= _OPTIONAL_SHARE * _usable_memory(device)
    if settings.batch_size is None:
        features = _feature_bytes(dataset, settings, may_be_sparse=sparse.issparse(dataset.x))
        needed += dataset.edge_index.nbytes + features.held
    return needed <= _OPTIONAL_SHARE * min(device_memory(device), host_memory())


def can_sort_edges(dataset: Dataset) -> bool:
    """Whether the host can hold all edges with weights. Mini-batches without them need far less."""
    return (_EDGE_BYTES[False][0] + _WEIGHT_BYTES[0]) * dataset.num_edges <= _OPTIONAL_SHARE * host_memory()


def refuse_if_too_large(
    dataset: Dataset, settings: Settings, device: torch.device, batch: MiniBatch | None = None
) -> None:
    """Refuse what cannot fit, since on a CPU the system would kill the process without a word."""
    weights, data = _weight_bytes(dataset, settings), _data_bytes(dataset, settings, batch, symmetric=True)
    sharing = local_ranks() if device.type == "cpu" else 1
    needed, total = sharing * (weights + data), _usable_memory(device)
    if needed <= _REFUSAL_MARGIN * total:
        return
    sizes = f"{dataset.name}, with {dataset.num_nodes:,} nodes and {dataset.num_features:,} features"
    if settings.kind.is_built_in:
        sizes += f", at --hidden {settings.hidden} and --layers {settings.layers}"
    advice = memory_advice(settings)
    if needed <= _REFUSAL_MARGIN * device_memory(device):
        advice = f"the rest is in use, so free it, choose another --device, or {advice}"
    elif sharing * weights > device_memory(device):
        advice = "the weights alone are too many: try fewer features or a smaller model"
    room = format_bytes(total) + " of free memory" * (device.type == "cuda")
    raise AdvisedMemoryError(
        f"out of memory on {device} (training needs about {format_bytes(needed)} of its {room} "
        f"for {sizes}): {advice}"
    )


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and _FAILED_ALLOCATION.search(str(error)) is not None


@contextmanager
def advising_on_memory(device: torch.device, advice: str) -> Iterator[None]:
    """Turn any allocator's failure into a MemoryError that says what to try next."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, AdvisedMemoryError) or not is_out_of_memory(error):
            raise
        detail = f" ({error})" if isinstance(error, MemoryError) and str(error) else ""
        raise MemoryError(f"out of memory on {device}{detail}: {advice}") from error
