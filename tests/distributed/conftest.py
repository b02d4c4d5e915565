from tests.ranks import loopback, on_ranks  # noqa: F401
