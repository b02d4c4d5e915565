"""Checks the kernels on this machine's devices against the float64 reference."""
