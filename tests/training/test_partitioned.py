"""The partitioned engine in real processes, against the engine that holds the whole graph."""

import json
import os
import weakref
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from scipy import sparse

import fastfagcn as ff
from fastfagcn.data import Dataset, Split
from fastfagcn.data.generate import heterophilous_dataset, uniform_edges
from fastfagcn.training import request
from fastfagcn.training.engines.full_graph import FullGraphEngine
from fastfagcn.training.engines.partitioned import PartitionedEngine
from fastfagcn.training.epochs import Run
from fastfagcn.training.errors import SettingsError
from fastfagcn.training.metrics import loss_and_score
from fastfagcn.training.preparation import Task, Training
from fastfagcn.training.results import Progress
from fastfagcn.training.scaling import FeatureScaling
from fastfagcn.training.settings import Settings
from tests.tolerance import assert_matches

CPU = torch.device("cpu")
LABELLED = 100
BASELINES = ["gcn", "gat", "appnp", "mlp"]


def directed_dataset(classes=3, density=1.0):
    """Only the first third of the nodes has labels, which leaves none for the last rank."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((300, 12), np.float32) * (rng.random((300, 12)) < density)
    y = np.where(np.arange(300) < LABELLED, rng.integers(classes, size=300), -1)
    edge_index = uniform_edges(300, 1500, directed=True, dtype=torch.int32).numpy()
    split = Split(*np.split(rng.permutation(LABELLED), [50, 75]))
    return Dataset("directed", edge_index, 300, x if density == 1 else sparse.csr_array(x), y, splits=[split])


def start(engine_type, dataset, settings, scaling, device, metric="accuracy"):
    """A run on that engine, with the first weights of seed 0."""
    manifest = SimpleNamespace(settings=settings, metric=metric)
    training = Training(manifest, engine_type(dataset, settings, scaling, device), dataset, None, None)
    task = Task(training, 0)
    return training.engine, task, Run(training, task)


def one_step(engine_type, dataset, metric, settings, device):
    engine, task, run = start(engine_type, dataset, settings, FeatureScaling("rows"), device)
    results = {part: loss_and_score(*task.outputs(run.model, part), metric) for part in ("val", "test")}
    results |= {"logits": engine.logits(run.model), "outputs": task.outputs(run.model, "test").logits}
    results["loss"] = run.train_epoch()
    gradients = torch.cat([weight.grad.flatten() for weight in run.model.parameters()])
    return engine, results | {"gradients": gradients}


def check_step(device):
    device = torch.device(device)
    unlabelled_rank = directed_dataset()
    all_labelled = heterophilous_dataset(150)
    all_labelled.splits = [Split(*np.split(np.random.default_rng(0).permutation(150), [70, 110]))]
    for dataset, metric, options in [
        (unlabelled_rank, "accuracy", {}),
        (replace(unlabelled_rank, edge_weight=np.arange(1500, dtype="f") % 4), "accuracy", {"model": "gcn"}),
        (all_labelled, "accuracy", {"layers": 3, "recompute": True}),
        (directed_dataset(classes=2, density=0.15), "roc_auc", {}),
        *((unlabelled_rank, "accuracy", {"model": model}) for model in BASELINES),
    ]:
        settings = Settings(dropout=0.0, **options)
        with patch.dict(os.environ, WORLD_SIZE="1"):
            _, expected = one_step(FullGraphEngine, dataset, metric, settings, CPU)
        engine, results = one_step(PartitionedEngine, dataset, metric, settings, device)
        if dataset is unlabelled_rank and 0 < dist.get_rank() == dist.get_world_size() - 1:
            assert (dataset.y[engine.part.nodes] == -1).all()
        for name, value in results.items():
            assert_matches(value, expected[name], torch.float32, name)
            # Each rank decides from these when to stop, so they must agree to the bit.
            own = value.flatten().to(device)
            assert all(own.equal(other) for other in list(engine.part.peers.gather_rows(own)))


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_give_the_loss_gradients_and_scores_of_one(on_ranks, ranks):
    on_ranks(ranks, check_step, "cpu")


def check_mixed_precision(device):
    """With dropout, the ranks learn, keep the same weights, and repeat themselves."""
    device, dataset = torch.device(device), heterophilous_dataset(300)
    dataset.splits = [Split(*np.split(np.arange(300), [200, 250]))]
    for precision in ("bfloat16", "float16"):
        settings, weights = Settings(precision=precision), []
        for _ in range(2):
            engine, task, run = start(PartitionedEngine, dataset, settings, FeatureScaling(), device)
            torch.manual_seed(dist.get_rank())
            before = loss_and_score(*task.outputs(run.model, "val"), "accuracy")[0]
            for _ in range(20):
                run.train_epoch()
            assert loss_and_score(*task.outputs(run.model, "val"), "accuracy")[0] < 0.9 * before
            own = torch.nn.utils.parameters_to_vector(run.model.parameters()).detach()
            weights += engine.part.peers.gather_rows(own)
        assert all(map(weights[0].equal, weights))


def test_mixed_precision_with_dropout(on_ranks):
    on_ranks(2, check_mixed_precision, "cpu")


def check_gpu():
    check_step("cuda:0")
    check_mixed_precision("cuda:0")


@pytest.mark.gpu
@pytest.mark.parametrize("backend, ranks", [("nccl", 1), ("gloo", 2)])
def test_the_engine_on_one_gpu(on_ranks, backend, ranks):
    on_ranks(ranks, check_gpu, backend=backend)


def check_holdings():
    dataset = directed_dataset()
    engine = PartitionedEngine(dataset, Settings(), FeatureScaling(), CPU)
    part = engine.part
    assert np.array_equal(engine.x, dataset.x[part.nodes])
    whole = ff.Graph.undirected(torch.from_numpy(dataset.edge_index), 300)
    assert part.graph.num_edges == torch.isin(whole.edge_index[1], part.nodes).sum() < 0.36 * whole.num_edges

    for options in [{}, {"recompute": True}, *({"model": model, "layers": 3} for model in BASELINES)]:
        settings = Settings(hidden=16, **options)
        engine, _, run = start(PartitionedEngine, dataset, settings, FeatureScaling(), CPU)
        run.train_epoch()
        part = engine.part
        sent = part.peers.gather_numbers([part.bytes_sent]).sum().item()
        assert f"exchange {sent:,} bytes" in engine.notes[0] and (sent == 0) == (settings.model == "mlp")


def test_a_rank_holds_its_own_share_and_reports_the_true_traffic(on_ranks):
    on_ranks(3, check_holdings)


def check_release():
    arrays = []

    def open_data(*arguments):
        dataset = heterophilous_dataset(100)
        arrays.extend(map(weakref.ref, (dataset.x, dataset.edge_index)))
        return dataset

    class Watcher(Progress):
        def advanced(self, index, run):
            assert [array() is None for array in arrays] == [True, True]
            arrays.append("checked")

    request.open_data = open_data
    ff.train(model="fagcn", epochs=1, device="cpu", progress=Watcher())
    assert ("checked" in arrays) == (dist.get_rank() == 0)


def test_training_lets_go_of_the_whole_features_and_edges(on_ranks):
    on_ranks(2, check_release)


def choose_and_predict(folder):
    """The ranks choose as one process would among the models that they run, and predict with any other."""
    data, options = directed_dataset(), {"epochs": 3, "dropout": 0.0, "device": "cpu"}
    result = ff.train(data, out=folder / "ranks", **options)
    assert list(result.as_dict()["candidates"]) == ["fagcn", "deep-fagcn", "mlp"]
    alone = json.loads((folder / "alone" / "results.json").read_text())["candidates"]
    assert all(each.val == pytest.approx(alone[each.name]) for each in result.choice.candidates)
    table = ff.predict(folder / "residual", data, device="cpu").filter(like="p_")
    np.testing.assert_allclose(table, np.load(folder / "residual.npy"), atol=1e-5)


def test_ranks_choose_a_model_and_predict_with_one_that_they_cannot_train(on_ranks, tmp_path):
    data, options = directed_dataset(), {"epochs": 3, "dropout": 0.0, "device": "cpu"}
    ff.train(data, out=tmp_path / "alone", **options)
    ff.train(data, model="residual", out=tmp_path / "residual", **options)
    np.save(
        tmp_path / "residual.npy", ff.predict(tmp_path / "residual", data, device="cpu").filter(like="p_")
    )
    on_ranks(2, choose_and_predict, tmp_path)


def train_until(epochs, folder):
    return ff.train(
        directed_dataset(), model="fagcn", out=folder, resume=True, epochs=epochs, dropout=0.0, device="cpu"
    )


def test_a_checkpoint_opens_with_any_number_of_ranks(on_ranks, tmp_path):
    expected = train_until(12, tmp_path / "alone").runs[0]
    train_until(3, tmp_path / "mixed")
    on_ranks(3, train_until, 6, tmp_path / "mixed")
    on_ranks(2, train_until, 9, tmp_path / "mixed")
    assert len(pd.read_csv(tmp_path / "mixed" / "run-0" / "history.csv")) == 9
    run = train_until(12, tmp_path / "mixed").runs[0]
    assert_matches(torch.tensor(run.history), torch.tensor(expected.history))
    assert (run.best_epoch, run.test) == (expected.best_epoch, expected.test)


def check_prediction(folder, expected):
    table = ff.predict(folder, replace(directed_dataset(), y=None, splits=[]), device="cpu")
    pd.testing.assert_frame_equal(table, expected, atol=1e-6)


def test_ranks_predict_what_one_does(on_ranks, tmp_path):
    train_until(3, tmp_path)
    on_ranks(2, check_prediction, tmp_path, ff.predict(tmp_path, directed_dataset(), device="cpu"))


def check_sata(folder):
    with pytest.raises(SettingsError, match=r"sata .* cannot run under torchrun"):
        ff.train(model="sata", out=folder, device="cpu")


def test_sata_is_refused_before_anything_is_written(on_ranks, tmp_path):
    on_ranks(2, check_sata, tmp_path / "run")
    assert not (tmp_path / "run").exists()
