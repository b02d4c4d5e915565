"""Mini-batches divided among ranks, in real processes."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from scipy import sparse

import fastfagcn as ff
from fastfagcn.data import save_dataset
from fastfagcn.data.generate import heterophilous_dataset
from fastfagcn.sampling import layerwise
from fastfagcn.training.optimizer import Optimizer
from tests.ranks import PATIENCE_SECONDS
from tests.training.test_torchrun import torchrun

DATA = heterophilous_dataset(120)
# Of the 72 training nodes, the last batch has two, so that one of three ranks gets none.
OPTIONS = {"batch_size": 35, "fanout": (4, 3), "dropout": 0.0, "epochs": 4, "runs": 2}


def _baseline_histories(device):
    options = {**OPTIONS, "runs": 1, "epochs": 2, "layers": 2, "device": device}
    return [
        ff.train(DATA, model=model, **options).runs[0].history for model in ("gcn", "gat", "appnp", "mlp")
    ]


def _train_like_one_process(folder, device, alone, probabilities, baselines):
    layerwise.BLOCK_VALUES = 32 * 40
    np.testing.assert_allclose(_baseline_histories(device), baselines, rtol=1e-4)
    result = ff.train(DATA, model="fagcn", out=folder / "ranks", device=device, **OPTIONS)
    for run, expected in zip(result.runs, alone, strict=True):
        np.testing.assert_allclose(run.history, expected.history, rtol=1e-4)
        assert run.test == expected.test
    table = ff.predict(folder / "alone", DATA, batch_size=9, device=device)
    np.testing.assert_allclose(table.filter(like="p_"), probabilities, atol=1e-5)

    noisy = {**OPTIONS, "dropout": 0.5, "runs": 1, "precision": "bfloat16", "recompute": True}
    straight = ff.train(DATA, model="fagcn", device=device, **noisy)
    ff.train(DATA, model="fagcn", out=folder / "resumed", device=device, **{**noisy, "epochs": 2})
    resumed = ff.train(DATA, out=folder / "resumed", device=device, resume=True, epochs=4)
    assert resumed.runs[0].history == straight.runs[0].history
    weights = torch.nn.utils.parameters_to_vector(resumed.model.parameters()).detach()
    of_rank_0 = weights.clone()
    dist.broadcast(of_rank_0, 0)
    assert torch.equal(weights, of_rank_0)


@pytest.mark.parametrize("ranks, device", [(3, "cpu"), pytest.param(2, "cuda:0", marks=pytest.mark.gpu)])
def test_ranks_take_the_steps_of_one_process_and_resume(on_ranks, tmp_path, ranks, device):
    alone = ff.train(DATA, model="fagcn", out=tmp_path / "alone", device=device, **OPTIONS).runs
    probabilities = ff.predict(tmp_path / "alone", DATA, device=device).filter(like="p_").to_numpy()
    on_ranks(
        ranks, _train_like_one_process, tmp_path, device, alone, probabilities, _baseline_histories(device)
    )


def _lose_rank_1_in_a_step():
    if dist.get_rank() == 1:
        Optimizer.backward = lambda *_: os._exit(0)
    with pytest.raises(ConnectionError, match="rank 0 could not reach the other ranks"):
        ff.train(DATA, model="fagcn", device="cpu", **OPTIONS)


def test_a_lost_rank_is_a_connection_error(on_ranks):
    on_ranks(2, _lose_rank_1_in_a_step)


@pytest.mark.slow
def test_the_command_under_torchrun_on_sparse_features(tmp_path, loopback):
    data = replace(DATA, x=sparse.csr_array(DATA.x * (DATA.x > 1.3)))
    save_dataset(data, tmp_path / "data")
    words = "train data --model fagcn --device cpu --batch-size 71 --fanout 4,3 --dropout 0 --epochs 4 --json"
    with torchrun(2, loopback, tmp_path, *words.split()) as job:
        output, notes = job.communicate(timeout=PATIENCE_SECONDS)
    assert job.returncode == 0 and "Warning" not in notes, notes
    (alone,) = ff.train(data, model="fagcn", device="cpu", **{**OPTIONS, "batch_size": 71, "runs": 1}).runs
    assert json.loads(output)["runs"][0]["final_loss"] == pytest.approx(alone.final_loss, rel=1e-5)
