"""Compiles what the all-pairs ops would launch on several cards, with no GPU, and prints what each needs."""

import json
from unittest.mock import patch

import torch

from fastfagcn.kernels import pairwise_launch
from fastfagcn.kernels.pairwise_tiling import Card
from tests.kernels.triton_compiling import CompileOnly, pretend_card, spilled_bytes

SHARED_KIBIBYTES = {80: 163, 86: 99, 90: 227}
CASES = [
    (90, torch.bfloat16, 128, "relu"),
    (90, torch.float32, 64, "sigmoid"),
    (90, torch.float32, 128, "relu"),
    (80, torch.float32, 64, "relu"),
    (86, torch.bfloat16, 128, "relu"),
    (86, torch.float32, 128, "relu"),
    (90, torch.float32, 128, "losses"),
    (86, torch.float16, 32, "losses"),
]


def report(capability, dtype, width, link):
    card = Card(capability == 90, SHARED_KIBIBYTES[capability] * 1024, 1)
    pretend_card(capability)
    names = ("magnitude_kernel", "split_kernel", "pairwise_kernel")
    kernels = {name: CompileOnly(getattr(pairwise_launch, name)) for name in names}
    x = torch.zeros(512, width, dtype=dtype)
    with patch.multiple(pairwise_launch, card_of=lambda device: card, **kernels):
        if link == "losses":
            pairwise_launch.softplus_sum(x, torch.zeros(2, 1, dtype=torch.int64), True)
            pairwise_launch.softmax_products(
                x, None, *pairwise_launch.exp_sums(x, None, True), True, [True, False]
            )
        else:
            pairwise_launch.forward(x, None, x, link, -0.5)
            pairwise_launch.backward(x, x, None, x, link, -0.5, [True, False, True])
    for kernel in kernels["pairwise_kernel"].compiled:
        needs = {
            "case": f"sm_{capability} {dtype} width {width} {link}",
            "shared": kernel.metadata.shared,
            "shared_limit": card.shared_bytes,
            "spilled_bytes": spilled_bytes(kernel),
            "fuses_multiply_add": kernel.metadata.enable_fp_fusion,
            "uses_tensor_cores": "mma" in kernel.asm["ptx"],
        }
        print(json.dumps(needs))


if __name__ == "__main__":
    for case in CASES:
        report(*case)
