"""Fused Adam, with the loss scaling that float16 needs and a state that safetensors can hold."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from fastfagcn.training.settings import Settings


def autocast(settings: Settings, device: torch.device) -> torch.autocast:
    """The context for a forward pass in the chosen precision."""
    mixed = settings.precision != "float32"
    dtype = getattr(torch, settings.precision) if mixed else None
    # A cached cast of the weights would go stale inside a CUDA graph.
    return torch.autocast(device.type, dtype, enabled=mixed, cache_enabled=False)


class Optimizer:
    """Call `backward(loss)`, combine the gradients across ranks if there are several, then `step()`."""

    def __init__(self, model: nn.Module, settings: Settings, device: torch.device) -> None:
        self._adam = torch.optim.Adam(
            model.parameters(),
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            fused=True,
            capturable=device.type == "cuda",
        )
        self._parameters = list(model.parameters())
        self._scaler = torch.GradScaler(device.type, enabled=settings.precision == "float16")

    def backward(self, loss: Tensor) -> None:
        """Replace the gradients by those of this loss."""
        for parameter in self._parameters:
            parameter.grad = None
        self._scaler.scale(loss).backward()

    def step(self) -> None:
        self._scaler.step(self._adam)
        self._scaler.update()

    def state(self) -> dict[str, Tensor]:
        tensors = {
            f"{index}.{name}": value
            for index, moments in self._adam.state_dict()["state"].items()
            for name, value in moments.items()
        }
        for name, number in self._scaler.state_dict().items():
            tensors[f"scaler.{name}"] = torch.tensor(number)
        return tensors

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            group, name = key.split(".")
            groups[group][name] = value
        self._scaler.load_state_dict({name: value.item() for name, value in groups.pop("scaler", {}).items()})
        moments = {int(index): values for index, values in groups.items()}
        self._adam.load_state_dict({**self._adam.state_dict(), "state": moments})
