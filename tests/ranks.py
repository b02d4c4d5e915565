"""Fixtures that run a function on several ranks."""

import multiprocessing
import os
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

# Ranks are forked from a server that has imported these once.
multiprocessing.set_forkserver_preload(["fastfagcn.training.train", "torch._dynamo", "hypothesis", "pytest"])


@pytest.fixture
def loopback():
    """The environment that keeps ranks on 127.0.0.1, with one thread each."""
    interface = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1"}


def _join_and_call(rank, count, store, backend, environment, function, arguments):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group(backend, store, timedelta(minutes=2), count, rank)
    function(*arguments)
    dist.destroy_process_group()


@pytest.fixture
def on_ranks(tmp_path_factory, loopback):
    """`on_ranks(count, function, *arguments)` calls the function in that many processes of one group."""

    def run(count, function, *arguments, backend="gloo"):
        store = (tmp_path_factory.mktemp("group") / "store").as_uri()
        torch.multiprocessing.start_processes(
            _join_and_call,
            (count, store, backend, loopback, function, arguments),
            count,
            start_method="spawn" if torch.cuda.is_available() else "forkserver",
        )

    return run
