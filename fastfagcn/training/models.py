"""The model that a set of settings describes."""

from typing import Any

from fastfagcn.nn.fagcn import FAGCN
from fastfagcn.nn.sata import SATA
from fastfagcn.training.settings import Settings


def build_model(settings: Settings, num_nodes: int, num_features: int, num_classes: int) -> Any:
    """A freshly initialised FAGCN or SATA, on the CPU."""
    sizes = num_features, settings.hidden, num_classes, settings.layers
    if settings.model == "fagcn":
        return FAGCN(*sizes, settings.eps, settings.dropout, recompute=settings.recompute)
    return SATA(*sizes, settings.dropout, num_nodes=num_nodes, **settings.model_options())
