"""The command under the real launcher."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest

import fastfagcn as ff
from tests.ranks import PATIENCE_SECONDS, free_port, launch


def torchrun(ranks, environment, folder, *arguments):
    return launch(
        f"--nproc-per-node {ranks}", free_port(), environment, folder, "-m", "fastfagcn", *arguments
    )


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 1000])
def test_a_killed_rank_ends_the_job_and_resume_continues_it(tmp_path, loopback, batch_size):
    options = [
        "train",
        "--model",
        "fagcn",
        "--device",
        "cpu",
        "--dropout",
        "0",
        "--patience",
        "0",
        "--epochs",
        "100",
        "--json",
    ]
    options += ["--batch-size", str(batch_size)] if batch_size else []
    with torchrun(2, loopback, tmp_path, *options) as job:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not any(tmp_path.glob("runs/*/run-0/checkpoint.safetensors")):
            assert job.poll() is None, job.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.005)
        ranks = {child.environ().get("RANK"): child for child in psutil.Process(job.pid).children()}
        ranks["1"].kill()
        output, _ = job.communicate(timeout=PATIENCE_SECONDS)
    assert job.returncode != 0
    assert output == ""
    assert not ranks["0"].is_running()

    with torchrun(3, loopback, tmp_path, *options, "--resume") as job:
        output, notes = job.communicate(timeout=PATIENCE_SECONDS)
    assert job.returncode == 0, notes
    for note in ("training fagcn on cpu", "resuming run 0 after epoch"):
        assert notes.count(note) == 1, notes
    assert notes.count("3 ranks hold up to") == (batch_size is None), notes
    (folder,) = (tmp_path / "runs").iterdir()
    assert json.loads(output) == json.loads((folder / "results.json").read_text())

    history = pd.read_csv(folder / "run-0" / "history.csv")
    alone = (
        ff.train(model="fagcn", device="cpu", dropout=0.0, epochs=10, batch_size=batch_size).runs[0].history
    )
    assert len(history) == 100
    assert history["train_loss"][:10].tolist() == pytest.approx(
        [epoch.train_loss for epoch in alone], rel=1e-5
    )


LEAVE_A_GROUP = """
import functools, weakref, torch, torch.distributed as dist
from fastfagcn.training import ranks

alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
dist.init_process_group = functools.partial(dist.init_process_group, **alone)
with ranks.process_group(torch.device("cpu")):
    group = weakref.ref(dist.group.WORLD)
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
assert group() is None
"""


@pytest.mark.slow
def test_the_group_does_not_outlive_ddp(loopback):
    """Its threads would otherwise run on while Python exits, and now and then abort the process."""
    environment = {**os.environ, **loopback, "WORLD_SIZE": "2"}
    root = Path(ff.__file__).parents[1]
    subprocess.run([sys.executable, "-c", LEAVE_A_GROUP], cwd=root, env=environment, check=True)
