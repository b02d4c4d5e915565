"""The ways to hold a graph for a model: whole, sampled, divided among ranks, or as PyG's models take it."""

import torch

from fastfagcn.data import Dataset
from fastfagcn.training import ranks
from fastfagcn.training.engines.base import Engine
from fastfagcn.training.engines.full_graph import FullGraphEngine
from fastfagcn.training.engines.mini_batches import MiniBatchEngine
from fastfagcn.training.engines.module_copy import UserModel
from fastfagcn.training.engines.partitioned import PartitionedEngine
from fastfagcn.training.engines.user_module import UserModuleEngine
from fastfagcn.training.scaling import FeatureScaling
from fastfagcn.training.settings import Settings


def open_engine(
    dataset: Dataset,
    settings: Settings,
    scaling: FeatureScaling,
    device: torch.device,
    user_model: UserModel | None = None,
) -> Engine:
    """The engine that the settings and the launch call for. It applies `scaling` to the features."""
    if user_model is not None:
        return UserModuleEngine(dataset, settings, scaling, device, user_model)
    if settings.batch_size is not None:
        return MiniBatchEngine(dataset, settings, scaling, device)
    if ranks.world_size() > 1:
        return PartitionedEngine(dataset, settings, scaling, device)
    return FullGraphEngine(dataset, settings, scaling, device)
