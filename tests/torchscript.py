"""torch 2.16 has neither `torch.jit.script` nor `torch.jit.trace`."""

import pytest
import torch

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"
)
jit_trace = getattr(torch.jit, "trace", None)
