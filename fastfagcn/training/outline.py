"""A model whose weights have shapes and no memory, for sizes that are not yet known to be safe."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastfagcn.training.models import build_model
from fastfagcn.training.settings import Settings


class _WithoutNormalDraws(TorchFunctionMode):
    """On the meta device `normal_` changes nothing, but takes over a second to import torch's compiler."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.normal_ else func(*args, **(kwargs or {}))


def model_outline(settings: Settings, num_nodes: int, num_features: int, num_classes: int) -> nn.Module:
    with torch.device("meta"), _WithoutNormalDraws():
        return build_model(settings, num_nodes, num_features, num_classes)
