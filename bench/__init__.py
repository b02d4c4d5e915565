"""The benchmark suite, which docs/benchmarking.md describes.

It is `bench` in a checkout and `fastfagcn.bench` once installed, so its modules import each other relatively.
"""
