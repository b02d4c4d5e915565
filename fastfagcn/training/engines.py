"""Picks the engine from the settings and torchrun's environment."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastfagcn.data import Dataset
from fastfagcn.training import ranks
from fastfagcn.training.features import FeatureScaling
from fastfagcn.training.full_graph import FullGraphEngine
from fastfagcn.training.minibatch import MiniBatchEngine
from fastfagcn.training.partitioned import PartitionedEngine
from fastfagcn.training.protocol import Engine
from fastfagcn.training.settings import Settings


@contextmanager
def open_engine(
    dataset: Dataset, settings: Settings, scaling: FeatureScaling, device: torch.device
) -> Iterator[Engine]:
    """Under torchrun, the process group is already joined. Rows of `dataset.x` still need `scaling`."""
    full_graph = PartitionedEngine if ranks.world_size() > 1 else FullGraphEngine
    engine_type = full_graph if settings.batch_size is None else MiniBatchEngine
    engine = engine_type(dataset, settings, scaling, device)
    del dataset  # so that the edge list is freed once the engine has prepared it
    try:
        yield engine
    finally:
        if isinstance(engine, MiniBatchEngine):
            engine.close()
