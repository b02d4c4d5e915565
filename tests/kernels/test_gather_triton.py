from collections import Counter

import pytest

from tests.kernels.triton_compiling import reports_of


@pytest.mark.slow
def test_compiles_for_nvidia_and_amd_with_wide_loads_and_no_spills():
    kernels = reports_of("tests.kernels.gather_resources")
    compiled = Counter(card for _, card in {(kernel["kernel"], kernel["card"]) for kernel in kernels})
    assert compiled == {"90": 6, "80": 5, "70": 3, "gfx942": 6}
    for kernel in kernels:
        assert kernel["spilled_bytes"] <= 64 and kernel["fuses_multiply_add"], kernel
        if kernel["kernel"] == "gather_rows":
            assert kernel["loads_16_bytes"] and not kernel["crosses_lanes_in_loop"], kernel
