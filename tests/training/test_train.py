import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse

import fastfagcn as ff
from fastfagcn.data import load_dataset
from fastfagcn.data.generate import heterophilous_dataset
from fastfagcn.data.splits import stratified_split
from fastfagcn.training import captured_epoch, epochs, forecast, memory, ranks
from fastfagcn.training.errors import SettingsError
from fastfagcn.training.models import BUILT_IN
from fastfagcn.training.results import Progress
from fastfagcn.training.runs import source
from tests.tolerance import assert_matches
from tests.training.test_models import WITHOUT_LABELS

CPU = torch.device("cpu")


def test_it_learns_the_generated_graph(device):
    assert ff.train(model="fagcn", epochs=100, lr=0.03, dropout=0.2, device=device).test_mean > 0.9


@pytest.mark.slow
def test_cora_reaches_its_usual_accuracy(data_dir, device):
    assert ff.train(data_dir / "cora.npz", preset="cora", device=device).test_mean > 0.815


@pytest.mark.parametrize("model", BUILT_IN)
def test_the_losses_are_those_of_a_plain_float64_loop(small, device, model):
    options = {"model": model, "dropout": 0.0, "device": device, **WITHOUT_LABELS.get(model, {})}
    result = ff.train(small, epochs=6, **options)
    untrained = ff.train(small, epochs=1, lr=0.0, **options).model.cpu().double().train()
    adam = torch.optim.Adam(
        untrained.parameters(), result.settings.lr, weight_decay=result.settings.weight_decay
    )
    x, edge_index, y = (torch.from_numpy(array) for array in (small.x, small.edge_index, small.y))
    nodes, losses = stratified_split(small.y, 0).train, []
    for _ in range(6):
        adam.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(untrained(x.double(), edge_index)[nodes], y[nodes]))
        losses[-1].backward()
        adam.step()
    reported = torch.tensor([epoch.train_loss for epoch in result.runs[0].history])
    assert_matches(reported, torch.stack(losses), torch.float16 if model == "sata" else torch.float32)


@pytest.mark.parametrize(
    "select, key", [("metric", lambda e: (e.val, -e.val_loss)), ("loss", lambda e: -e.val_loss)]
)
def test_it_stops_early_and_scores_the_best_epochs_weights(small, device, select, key):
    result = ff.train(small, model="fagcn", epochs=500, patience=7, lr=0.1, select=select, device=device)
    run = result.runs[0]
    assert run.epochs == len(run.history) == run.best_epoch + 7 < 500
    assert run.history[run.best_epoch - 1] == max(run.history, key=key)
    assert run.final_loss == run.history[-1].train_loss
    logits = result.model(torch.from_numpy(small.x).to(device), torch.from_numpy(small.edge_index).to(device))
    right, split = logits.argmax(1).cpu().numpy() == small.y, stratified_split(small.y, 0)
    assert (run.val, run.test) == pytest.approx((right[split.val].mean(), right[split.test].mean()))


def test_test_labels_have_no_influence_on_training(small):
    small.splits = [stratified_split(small.y, 0)]
    y = small.y.copy()
    y[small.splits[0].test] = 0
    first, second = (
        ff.train(data, model="fagcn", epochs=10).runs[0] for data in (small, replace(small, y=y))
    )
    assert (first.history, first.best_epoch) == (second.history, second.best_epoch)


def test_run_k_is_the_run_with_seed_k_and_the_callers_random_state_is_kept(small, device):
    before = torch.get_rng_state()
    result = ff.train(small, model="fagcn", epochs=8, runs=3, seed=5, device=device)
    assert torch.equal(torch.get_rng_state(), before)
    assert result.runs[2] == ff.train(small, model="fagcn", epochs=8, seed=7, device=device).runs[0]
    assert len({run.final_loss for run in result.runs}) == 3
    scores = [run.test for run in result.runs]
    assert (result.test_mean, result.test_std) == pytest.approx((np.mean(scores), np.std(scores)))


def test_every_epoch_draws_new_dropout(small, device):
    history = ff.train(small, model="fagcn", epochs=8, lr=0.0, device=device).runs[0].history
    assert len({epoch.train_loss for epoch in history}) == 8
    assert len({epoch.val_loss for epoch in history}) == 1


def test_it_trains_inside_no_grad(small):
    with torch.inference_mode():
        inside = ff.train(small, model="fagcn", epochs=3)
    assert inside.runs == ff.train(small, model="fagcn", epochs=3).runs


def test_ranks_share_their_first_weights_and_nothing_else(monkeypatch):
    def draw(rank, epoch):
        monkeypatch.setenv("WORLD_SIZE", "3")
        monkeypatch.setenv("RANK", str(rank))
        ranks.seed_epoch(CPU, 0, epoch)
        return torch.rand(()).item()

    assert draw(0, 0) == draw(2, 0)
    assert len({draw(rank, epoch) for rank in range(3) for epoch in (1, 2, 3)}) == 9


@pytest.mark.parametrize("model", BUILT_IN)
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("share", [0.05, 1])
def test_mixed_precision_follows_float32(small, device, model, precision, share):
    small.x = sparse.csr_array(small.x * (np.random.default_rng(0).random(small.x.shape) < share))
    options = {
        "model": model,
        "hidden": 16,
        "dropout": 0.0,
        "device": device,
        **WITHOUT_LABELS.get(model, {}),
    }
    full, mixed = (
        ff.train(small, epochs=6, precision=name, **options).runs[0] for name in ("float32", precision)
    )
    # In float16, a step whose scaled gradients overflow is skipped, and the same loss comes again.
    steps = len({epoch.train_loss for epoch in mixed.history})
    assert mixed.final_loss != full.final_loss
    assert steps >= 4 and mixed.final_loss == pytest.approx(full.history[steps - 1].train_loss, rel=0.05)


def test_recomputing_changes_nothing(small, device):
    plain, recomputed = (
        ff.train(small, model="fagcn", epochs=6, recompute=on, device=device).runs[0] for on in (False, True)
    )
    assert_matches(torch.tensor(recomputed.history), torch.tensor(plain.history), torch.float32)


def test_each_of_satas_switches_reaches_the_model(small):
    variants = [{}, {"prune": False}, {"augment": False}, {"topology_start": "table"}]
    losses = {
        ff.train(small, model="sata", epochs=2, threshold=0.1, **each).runs[0].final_loss for each in variants
    }
    assert len(losses) == len(variants)


def test_satas_time_is_forecast_before_the_first_epoch(small, device, monkeypatch):
    class Listener(Progress, list):
        wants_forecast = True
        note = list.append

        def advanced(self, index, run):
            self.append("epoch")

    monkeypatch.setitem(forecast.SAMPLE_NODES, device, 50)
    for augment in (True, False):
        ff.train(
            small, model="sata", epochs=1, augment=augment, device=device, progress=(heard := Listener())
        )
        assert heard[-2].startswith("estimated time") == augment and heard[-1] == "epoch"


@pytest.mark.parametrize(
    "options, advice",
    [
        ({}, "try --recompute, then mini-batches"),
        ({"recompute": True}, r"try mini-batches \(--batch-size.*torchrun"),
    ],
)
def test_a_failed_allocation_names_the_next_option(small, device, monkeypatch, options, advice):
    monkeypatch.setattr(epochs, "node_losses", lambda *_: torch.empty(2**55, device=device))
    with pytest.raises(MemoryError, match=f"out of memory on {device}.*{advice}"):
        ff.train(small, model="fagcn", device=device, **options)


def test_the_edge_list_is_freed_once_the_graph_is_prepared(monkeypatch):
    watched = []

    def generate():
        dataset = heterophilous_dataset(50)
        watched.append(weakref.ref(dataset.edge_index))
        return dataset

    class Watcher(Progress):
        def advanced(self, index, run):
            watched.append(watched[0]() is None)

    monkeypatch.setattr(source, "heterophilous_dataset", generate)
    ff.train(model="fagcn", epochs=1, progress=Watcher())
    assert watched[1:] == [True]


def test_what_cannot_fit_is_refused_before_it_is_tried(small, monkeypatch):
    monkeypatch.setattr(memory, "device_memory", lambda device: 100_000)
    with pytest.raises(MemoryError, match=r"training needs about .* try --recompute"):
        ff.train(small, model="fagcn")


@pytest.mark.parametrize("name", ["gpu", "meta", "cuda:99"])
def test_a_bad_device_is_named(small, name):
    with pytest.raises(SettingsError, match=name):
        ff.train(small, model="fagcn", device=name)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "graph, options",
    [
        ("cora", {}),
        ("minesweeper", {}),
        ("cora", {"precision": "float16"}),
        *(("cora", {"model": model}) for model in BUILT_IN if model != "fagcn"),
    ],
)
def test_replayed_epochs_equal_eager_ones(data_dir, monkeypatch, graph, options):
    dataset, calls, epoch = load_dataset(data_dir / f"{graph}.npz"), [], epochs.Run._epoch
    options = {"model": "fagcn", **options}
    monkeypatch.setattr(epochs.Run, "_epoch", lambda self: calls.append(1) or epoch(self))
    replayed = ff.train(dataset, epochs=30, **options)
    assert replayed.device.startswith("cuda") and len(calls) == captured_epoch.EAGER_CALLS + 1
    assert ff.train(dataset, epochs=30, capture=False, **options).runs == replayed.runs


def test_a_container_limits_the_memory_that_is_counted_on(monkeypatch):
    assert ff.info(device="cpu")["device_bytes"] > 1 << 20
    monkeypatch.setattr("fastfagcn.host_memory._cgroup_limits", lambda process: [1 << 20])
    assert ff.info(device="cpu")["device_bytes"] == 1 << 20
    with pytest.raises(MemoryError, match=r"of its 1 MiB.*--recompute"):
        ff.train(model="fagcn", device="cpu")
