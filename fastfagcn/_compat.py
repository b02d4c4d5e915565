"""Every private name of torch and PyG that this package uses. tests/test_compat.py tests each of them."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def in_transform() -> bool:
    """Whether `torch.func`, forward-mode AD or `torch.jit.trace` is active. They need torch's own ops."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )


def outside_transforms() -> AbstractContextManager[Any]:
    """A context whose new tensors are not wrapped by an active `torch.func` transform."""
    return torch._C._DisableFuncTorch()


# How many dispatch modes are active, such as a fake mode or a FLOP counter. Each wants to see every op.
count_dispatch_modes = torch._C._len_torch_dispatch_stack

# Whether a gradient is a whole batch of them, from `autograd.grad(is_grads_batched=True)`.
is_batch_of_gradients = torch._C._functorch.is_legacy_batchedtensor

# Whether a tensor is all zeros and has no memory, as the gradient of `sgn` is.
is_zero_without_memory = Tensor._is_zerotensor


def raw_stream(device_index: int) -> int:
    """The address of a GPU's current stream. The public call would add a tenth to a small graph's time."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T by oneDNN, which on AMD processors is faster than the library behind `torch.mm`."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
