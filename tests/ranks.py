"""Fixtures that run a function on several ranks."""

import multiprocessing
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

PATIENCE_SECONDS = 180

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


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def launch(options, port, environment, folder, *program):
    """One torchrun agent on loopback."""
    options += f" --master-addr 127.0.0.1 --master-port {port} --local-addr 127.0.0.1"
    command = [sys.executable, "-m", "torch.distributed.run", *options.split(), *program]
    environment = {**os.environ, **environment, "PYTHONPATH": str(Path(__file__).parents[1])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as job:
        try:
            yield job
        finally:
            job.terminate()  # which torchrun passes on to its ranks
