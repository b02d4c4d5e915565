"""The one rule by which results are compared with a float64 reference."""

import torch

RELATIVE_ERROR = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def assert_matches(actual, expected, dtype=None, name="result", floor=0.0):
    """Bound the error's norm, and its worst element so that one bad row cannot hide in the average.

    `dtype` is the precision of the computation, by default that of `actual`. `floor` is the size of
    the terms of a sum that may cancel, against which its error is then judged.
    """
    assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, expected {expected.shape}"
    if expected.numel() == 0:
        return
    limit = RELATIVE_ERROR[dtype or actual.dtype]
    expected = expected.detach().cpu().double()
    error = actual.detach().cpu().double() - expected
    norm, peak = max(expected.norm().item(), floor), max(expected.abs().max().item(), floor)
    assert error.norm() <= limit * norm, f"{name}: error {error.norm():.3g} beside a norm of {norm:.3g}"
    assert error.abs().max() <= 2 * limit * peak, f"{name}: worst {error.abs().max():.3g} beside {peak:.3g}"
