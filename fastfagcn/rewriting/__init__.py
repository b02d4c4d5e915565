"""Runs any model's gathers and sums on the fused kernels. docs/kernels.md explains how."""
