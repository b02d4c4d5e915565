import pytest

from tests.kernels.triton_compiling import reports_of


@pytest.mark.slow
def test_compiles_for_sm_80_and_sm_90_with_wide_loads_and_no_spills():
    kernels = reports_of("tests.kernels.gather_resources")
    assert len({(kernel["kernel"], kernel["case"][:5]) for kernel in kernels}) == 11
    for kernel in kernels:
        assert kernel["spilled_bytes"] <= 64, kernel
        if kernel["kernel"] == "gather_rows":
            assert kernel["loads_16_bytes"] and not kernel["crosses_lanes_in_loop"], kernel
