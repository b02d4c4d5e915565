"""Adam, with the loss scaling that float16 needs and a state that safetensors can hold."""

import torch
from torch import Tensor, nn

from fastfagcn._compat import UncheckedAdam
from fastfagcn.training.settings import Settings

# The loss scale doubles over 2,000 steps. It grows a little on each, so a checkpoint need not count them.
_SCALE_GROWTH = 2 ** (1 / 2000)
# A checkpoint's name for each tensor of Adam's state.
_SAVED_NAMES = {"exp_avg": "mean", "exp_avg_sq": "square", "step": "step"}


def autocast(settings: Settings, device: torch.device) -> torch.autocast:
    """The context for a forward pass in the chosen precision."""
    mixed = settings.precision != "float32"
    dtype = getattr(torch, settings.precision) if mixed else None
    # A cached cast of the weights would go stale inside a CUDA graph.
    return torch.autocast(device.type, dtype, enabled=mixed, cache_enabled=False)


class Optimizer:
    """Call `backward(loss)`, then `step()`. Neither waits for the device, so a CUDA graph can hold both."""

    def __init__(self, model: nn.Module, settings: Settings, device: torch.device) -> None:
        self._parameters = dict(model.named_parameters())
        self._adam = UncheckedAdam(
            model.parameters(),
            settings.lr,
            weight_decay=settings.weight_decay,
            fused=True,
            capturable=device.type == "cuda",
        )
        self._scaler = torch.amp.GradScaler(
            device.type,
            growth_factor=_SCALE_GROWTH,
            growth_interval=1,
            enabled=settings.precision == "float16",
        )
        # Adam would make its state in the first step, but a checkpoint is copied into it before that.
        for parameter in model.parameters():
            self._adam.state[parameter] = {
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
                "step": parameter.new_zeros((), dtype=torch.float32),
            }

    def backward(self, loss: Tensor) -> None:
        """Replace the gradients by those of this loss. In float16 they are scaled up until `step`."""
        self._adam.zero_grad()
        self._scaler.scale(loss).backward()

    def step(self) -> None:
        self._scaler.step(self._adam)
        self._scaler.update()

    def state(self) -> dict[str, Tensor]:
        """The same names and shapes on every device."""
        scale = {"scale": torch.tensor(self._scaler.get_scale())} if self._scaler.is_enabled() else {}
        return scale | {
            f"{name}.{saved_name}": self._adam.state[parameter][key]
            for name, parameter in self._parameters.items()
            for key, saved_name in _SAVED_NAMES.items()
        }

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(tensors[name])
        if self._scaler.is_enabled():
            self._scaler.load_state_dict(self._scaler.state_dict() | {"scale": tensors["scale"].item()})
