"""Picks the engine from the settings and torchrun's environment."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastfagcn.data import Dataset
from fastfagcn.training import ranks
from fastfagcn.training.distributed.engine import PartitionedEngine
from fastfagcn.training.errors import SettingsError
from fastfagcn.training.features import FeatureScaling
from fastfagcn.training.full_graph import FullGraphEngine
from fastfagcn.training.protocol import Engine
from fastfagcn.training.settings import Settings


@contextmanager
def open_engine(
    dataset: Dataset, settings: Settings, scaling: FeatureScaling, device: torch.device
) -> Iterator[Engine]:
    """Under torchrun, the process group is already joined. Rows of `dataset.x` still need `scaling`."""
    if settings.batch_size is not None:
        raise SettingsError("only full-graph training is available")
    engine_type = PartitionedEngine if ranks.world_size() > 1 else FullGraphEngine
    engine = engine_type(dataset, settings, scaling, device)
    del dataset  # so that the edge list is freed once the engine has prepared it
    yield engine
