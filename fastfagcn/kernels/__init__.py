"""Triton kernels and the launchers of the native ones. Nothing here knows of autograd."""
