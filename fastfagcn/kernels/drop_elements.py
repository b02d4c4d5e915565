"""Dropout on dense CPU features."""

from torch import Tensor

from fastfagcn.kernels.backends import INSTRUCTION_SET
from fastfagcn.kernels.interface import DTYPE_CODES
from fastfagcn.kernels.native import extension, new_tensor, run_on


def drop_elements(x: Tensor, seed: Tensor, dropout: float) -> Tensor:
    if not (x.is_cpu and seed.is_cpu):
        raise ValueError(f"x is on {x.device}, but this program was traced for training on the CPU")
    out = new_tensor(x.shape, x.dtype, x.device)
    kernel = extension.KERNELS[INSTRUCTION_SET].drop_elements
    run_on(x, kernel, DTYPE_CODES[x.dtype], x.numel(), x.contiguous(), seed, dropout, out)
    return out
