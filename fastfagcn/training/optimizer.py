"""Fused Adam, with the loss scaling that float16 needs and a state that safetensors can hold."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from fastfagcn.training.settings import Settings

# On a GPU, one thread block updates up to 65,536 values of a tensor in turn, so a small model's update would
# crawl through a single block. Its weights go in as about this many pieces, which one launch still takes.
PIECES = {"cpu": 1, "cuda": 24}
_VALUES_PER_PASS = 2048
# The loss scale halves on each overflow, and doubles over 2,000 steps without one.
_FIRST_SCALE, _SHRINK, _GROW = 2.0**16, 0.5, 2 ** (1 / 2000)


def autocast(settings: Settings, device: torch.device) -> torch.autocast:
    """The context for a forward pass in the chosen precision."""
    mixed = settings.precision != "float32"
    dtype = getattr(torch, settings.precision) if mixed else None
    # A cached cast of the weights would go stale inside a CUDA graph.
    return torch.autocast(device.type, dtype, enabled=mixed, cache_enabled=False)


class _Slot:
    """A parameter and Adam's state for it, whole and in pieces."""

    def __init__(self, parameter: Tensor, piece: int) -> None:
        self.parameter, self._piece = parameter, piece
        self.mean, self.square = torch.zeros_like(parameter), torch.zeros_like(parameter)
        self._views = [self._split(whole) for whole in (parameter.detach(), self.mean, self.square)]
        self.steps = torch.zeros(len(self._views[0]), dtype=torch.float32, device=parameter.device)
        self._views.append(self.steps.unbind())

    def _split(self, whole: Tensor) -> tuple[Tensor, ...]:
        return (whole,) if whole.numel() <= self._piece else whole.view(-1).split(self._piece)

    def pieces(self) -> Iterable[tuple[Tensor, ...]]:
        """The gradient, weights, mean, square and step count of each piece, if there is a gradient."""
        gradient = self.parameter.grad
        return () if gradient is None else zip(self._split(gradient.contiguous()), *self._views, strict=True)


class Optimizer:
    """Call `backward(loss)`, combine the gradients across ranks if there are several, then `step()`.

    Nothing here waits for the device. It calls torch's functional Adam, because `torch.optim.Adam` spends a
    second importing the compiler.
    """

    def __init__(self, model: nn.Module, settings: Settings, device: torch.device) -> None:
        values = sum(parameter.numel() for parameter in model.parameters())
        piece = math.ceil(values / PIECES[device.type] / _VALUES_PER_PASS) * _VALUES_PER_PASS
        self._slots = {name: _Slot(parameter, piece) for name, parameter in model.named_parameters()}
        self._settings = settings
        self._scale = torch.tensor(_FIRST_SCALE, device=device) if settings.precision == "float16" else None

    def backward(self, loss: Tensor) -> None:
        """Replace the gradients by those of this loss. In float16 they are scaled up until `step`."""
        for slot in self._slots.values():
            slot.parameter.grad = None
        (loss if self._scale is None else loss * self._scale).backward()

    def step(self) -> None:
        pieces = [piece for slot in self._slots.values() for piece in slot.pieces()]
        gradients, weights, means, squares, steps = map(list, zip(*pieces, strict=True))
        overflow = None if self._scale is None else ~nn.utils.get_total_norm(gradients).isfinite()
        adam(
            *(weights, gradients, means, squares, [], steps),
            fused=True,
            grad_scale=self._scale,
            found_inf=None if overflow is None else overflow.float(),
            lr=self._settings.lr,
            weight_decay=self._settings.weight_decay,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
        if self._scale is not None and overflow is not None:
            self._scale *= torch.full_like(self._scale, _GROW).masked_fill_(overflow, _SHRINK)

    def state(self) -> dict[str, Tensor]:
        """The same names and shapes on every device."""
        tensors = {} if self._scale is None else {"scale": self._scale}
        for name, slot in self._slots.items():
            tensors |= {
                f"{name}.mean": slot.mean,
                f"{name}.square": slot.square,
                f"{name}.step": slot.steps.max(),
            }
        return tensors

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(tensors[name])
        for name, slot in self._slots.items():
            slot.steps.copy_(tensors[f"{name}.step"])
