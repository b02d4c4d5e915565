"""Each gate's value and slope, for the Triton kernels. fastfagcn/reference/gates.py has the formulas."""

# Triton reads annotations as part of its own language.
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _tanh(z):
    """The closed form loses its relative accuracy near zero, where the series takes over."""
    closed = 1 - 2 / (tl.exp(2 * z) + 1)
    square = z * z
    if z.dtype == tl.float64:
        return tl.where(square < 1e-8, z - z * square / 3, closed)
    else:
        return tl.where(square < 0.005, z + z * square * (square * (2 / 15) - 1 / 3), closed)


@triton.jit
def leaky_relu(z, negative_slope):
    return tl.where(z > 0, z, z * negative_slope)


@triton.jit
def apply_gate(z, peak, negative_slope, GATE: tl.constexpr):
    """The value and the slope. The softmax has no denominator yet, and `peak` is taken from its exponent."""
    if GATE == "tanh":
        value = _tanh(z)
        slope = 1 - value * value
    elif GATE == "sigmoid":
        small = tl.exp(-tl.abs(z))  # which cannot overflow
        upper = 1 / (1 + small)
        value, slope = tl.where(z > 0, upper, small * upper), small * upper * upper
    elif GATE == "relu":
        value, slope = tl.where(z < 0, 0, z), (z > 0).to(z.dtype)
    elif GATE == "identity":
        value, slope = z, tl.full(z.shape, 1, z.dtype)
    elif GATE == "softmax":
        leaked = leaky_relu(z, negative_slope)
        # A fused multiply-add would keep the product's rounding error, which is large for a huge score.
        # The peak less itself is not always 0: a score of infinity must give NaN, as in torch.softmax.
        value = tl.exp(tl.where(leaked == peak, peak - peak, leaked - peak))
        slope = tl.where(z > 0, value, value * negative_slope)
    else:
        value, slope = tl.full(z.shape, 1, z.dtype), tl.zeros(z.shape, z.dtype)
    return value, slope
