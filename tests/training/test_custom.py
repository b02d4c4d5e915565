"""The user's own module in the trainer."""

import copy
import json
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from scipy import sparse
from torch import nn
from torch.nn.parameter import is_lazy
from torch_geometric import nn as pyg

import fastfagcn as ff
from fastfagcn.cli import main
from fastfagcn.data.generate import heterophilous_dataset
from fastfagcn.data.splits import stratified_split
from fastfagcn.training.errors import RunFolderError, SettingsError
from fastfagcn.training.runs.manifest import checksum_of

FEATURES, CLASSES = 32, 4


class Plain(nn.Module):
    def __init__(self, width=8, finish=lambda out: out, cached=False):
        super().__init__()
        self.conv, self.head = pyg.GCNConv(FEATURES, width, cached=cached), nn.Linear(width, CLASSES)
        self.finish = finish

    def forward(self, x, edge_index):
        return self.finish(self.head(self.conv(x, edge_index).relu()))


class Awkward(nn.Module):
    """Lazy, tied, frozen and unused parameters, and buffers that are updated or replaced."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = pyg.GCNConv(-1, 8, cached=True), nn.LazyBatchNorm1d()
        self.first, self.second, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.LazyLinear(CLASSES)
        self.second.weight = self.first.weight
        self.second.bias.requires_grad_(False)
        self.weights = nn.Parameter(torch.ones(()))  # A checkpoint has the names weights.* too.
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x, edge_index):
        h = nn.functional.dropout(self.norm(self.conv(x, edge_index)), 0.3, self.training)
        if self.training:
            self.mean = 0.5 * self.mean + h.detach().mean(0)
        return self.head(self.second(self.first(h - self.mean).relu())).log_softmax(1)


class Adaptive(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.conv = nn.Linear(FEATURES, CLASSES), pyg.FAConv(CLASSES, cached=True)

    def forward(self, x, edge_index):
        h = self.encoder(x)
        return self.conv(h, h, edge_index)


def inputs(dataset):
    return torch.from_numpy(dataset.x), torch.from_numpy(dataset.edge_index).long()


def probabilities(table):
    return table.filter(like="p_").to_numpy()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_losses_are_those_of_the_users_own_loop_and_the_module_is_unchanged(small, device, dtype):
    module, (x, edge_index) = Plain().to(dtype), inputs(small)
    result = ff.train(replace(small, x=sparse.csr_array(small.x)), model=module, epochs=6, device=device)
    adam, losses = torch.optim.Adam(module.parameters(), 0.01, weight_decay=5e-4), []
    nodes = stratified_split(small.y, 0).train
    for _ in range(6):
        adam.zero_grad()
        logits = module(x.to(dtype), edge_index)
        loss = nn.functional.cross_entropy(logits[nodes], torch.from_numpy(small.y[nodes]))
        loss.backward()
        adam.step()
        losses.append(loss.item())
    assert [epoch.train_loss for epoch in result.runs[0].history] == pytest.approx(losses, rel=1e-4)
    assert type(result.model) is Plain and not result.model.training


@pytest.mark.parametrize("as_function", [False, True])
def test_an_awkward_module_resumes_exactly_and_predicts_its_best_epoch(small, tmp_path, as_function):
    model, options = Awkward if as_function else Awkward(), {"device": "cpu", "lr": 0.1, "patience": 3}
    unbroken = ff.train(small, model=model, epochs=40, runs=2, **options)
    assert all(run.epochs == run.best_epoch + 3 for run in unbroken.runs)
    begun = ff.train(small, model=model, epochs=2, out=tmp_path, **options)
    again = Awkward if as_function else begun.model  # Run 1 must not start from these trained weights.
    resumed = ff.train(small, model=again, epochs=40, runs=2, out=tmp_path, resume=True, **options)
    assert resumed.runs == unbroken.runs
    assert resumed.model.second.weight is resumed.model.first.weight

    fresh = Awkward()
    for index, run in enumerate(resumed.runs):
        trained, nodes = ff.load_run(tmp_path, model=fresh, run=index), stratified_split(small.y, index).val
        logits = trained.model(*inputs(small)).detach()
        table = ff.predict(tmp_path, small, model=fresh, run=index, device="cpu")
        np.testing.assert_allclose(
            probabilities(table), trained.saved.calibration.calibrated(logits).softmax(1), atol=1e-5
        )
        loss = -logits[nodes, small.y[nodes]].mean().item()
        assert loss == pytest.approx(run.history[run.best_epoch - 1].val_loss, rel=1e-4)
    assert is_lazy(fresh.head.weight)


def test_a_module_starts_every_run_alike_and_a_function_draws_new_weights(small):
    small.splits = [stratified_split(small.y, 0)]
    same, drawn = (ff.train(small, model=model, epochs=2, runs=2).runs for model in (Plain(), Plain))
    assert same[0].final_loss == pytest.approx(same[1].final_loss, rel=1e-5)
    assert drawn[0].final_loss != pytest.approx(drawn[1].final_loss, rel=1e-5)


def test_log_probabilities_train_and_predict_as_logits_do(small, tmp_path):
    module = Plain()
    logged, tables = copy.deepcopy(module), []
    logged.finish = nn.LogSoftmax(1)
    for name, model in (("logits", module), ("logged", logged)):
        ff.train(small, model=model, epochs=5, out=tmp_path / name)
        tables.append(probabilities(ff.predict(tmp_path / name, small, model=model)))
    np.testing.assert_allclose(*tables, atol=1e-5)


@pytest.mark.parametrize("accelerated", [False, True])
def test_a_graph_that_a_layer_cached_does_not_answer_for_a_new_one(small, tmp_path, accelerated):
    module, new = Adaptive(), replace(heterophilous_dataset(120, seed=1), y=None, class_names=[])
    module = ff.accelerate(module) if accelerated else module
    trained = ff.train(small, model=module, epochs=3, out=tmp_path, device="cpu").model
    loaded = ff.load_run(tmp_path, model=Adaptive())
    expected = loaded.saved.calibration.calibrated(loaded.model(*inputs(new))).softmax(1).detach()
    np.testing.assert_allclose(probabilities(ff.predict(tmp_path, new, model=trained)), expected, atol=1e-5)


def test_a_built_in_model_may_be_passed_as_a_module(small):
    history = ff.train(small, model=ff.FAGCN(FEATURES, 8, CLASSES, dropout=0.0), epochs=5).runs[0].history
    assert history[-1].train_loss < history[0].train_loss


def test_a_module_may_have_kept_a_result_of_an_earlier_call(small):
    module = Plain()
    module.last_logits = module(*inputs(small))
    assert torch.equal(ff.train(small, model=module, epochs=1).model.last_logits, module.last_logits)


@pytest.mark.parametrize("position, name", [(0, "x"), (1, "edge_index")])
def test_a_module_that_writes_to_its_inputs_is_refused_and_leaves_the_data_alone(small, position, name):
    def overwrite(module, inputs):
        if module.training:
            inputs[position].zero_()

    module, before = Plain(), copy.deepcopy(small)
    module.register_forward_pre_hook(overwrite)
    with pytest.raises(SettingsError, match=f"changes its input {name} in place"):
        ff.train(small, model=module, epochs=1, scaling="none")
    assert np.array_equal(small.x, before.x) and np.array_equal(small.edge_index, before.edge_index)


def test_lambdas_that_refer_to_the_module_follow_its_copy(small, tmp_path):
    class Written(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.norm = nn.Linear(FEATURES, CLASSES), nn.BatchNorm1d(CLASSES)

        def forward(self, x, edge_index):
            return self.norm(self.head(nn.functional.dropout(x, 0.5, self.training)))

    class Closed(Written):
        def __init__(self):
            super().__init__()
            head, normalize = self.head, self.norm.forward
            self.drop = lambda x, p=0.5: nn.functional.dropout(x, p, self.training)
            self.steps = [lambda x: head(x)]
            self.register_forward_hook(lambda module, inputs, out: normalize(out))

        def forward(self, x, edge_index):
            return self.steps[0](self.drop(x))

    written, closed = Written(), Closed()
    closed.load_state_dict(written.state_dict())
    expected = ff.train(small, model=written, epochs=4).runs
    assert ff.train(small, model=closed, epochs=4, out=tmp_path).runs == expected
    torch.testing.assert_close(closed.state_dict(), written.state_dict())
    assert all(parameter.grad is None for parameter in closed.parameters())
    tables = [ff.predict(tmp_path, small, model=model) for model in (Closed, written)]
    np.testing.assert_array_equal(*map(probabilities, tables))


def test_a_training_begun_with_a_function_starts_no_run_from_a_trained_module(small, tmp_path):
    trained = ff.train(small, model=Plain, epochs=2, out=tmp_path).model
    with pytest.raises(RunFolderError, match="pass that function as model="):
        ff.train(small, model=trained, runs=2, out=tmp_path, resume=True)
    assert not (tmp_path / "initial.safetensors").exists()


def changed(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


@pytest.mark.parametrize(
    "make, message",
    [
        (
            lambda: Plain(finish=lambda out: out[:, :3]),
            r"shape \(120, 4\).* got torch.float32 of shape \(120, 3\)",
        ),
        (lambda: Plain(finish=lambda out: out.repeat(1, 2)), r"of shape \(120, 8\)"),
        (lambda: Plain(finish=lambda out: out.mean(0)), r"of shape \(4,\)"),
        (lambda: Plain(finish=lambda out: (out, out)), "got tuple"),
        (lambda: Plain(finish=nn.Softmax(1)), "returns probabilities"),
        (lambda: Plain().requires_grad_(False), "no parameters to train"),
        (lambda: changed(Plain(), spare=nn.LazyLinear(2)), "lazy spare.weight has no size"),
        (lambda: changed(Plain(), lock=threading.Lock()), "deepcopy fails"),
        (lambda: changed(Plain(), table=nn.Buffer(torch.eye(2).to_sparse())), "dense tensors.*table is not"),
        (lambda: list, "a function that returns one, got list"),
        (lambda: pyg.GCNConv, "function of no arguments.*in_channels"),
        (lambda: nn.Linear(FEATURES, CLASSES), r"called as model\(x, edge_index\)"),
        (lambda: "custom", "pass the module"),
    ],
)
def test_an_unusable_model_is_refused_and_leaves_the_folder_free(small, tmp_path, make, message):
    with pytest.raises(SettingsError, match=message):
        ff.train(small, model=make(), out=tmp_path)
    assert not list(tmp_path.glob("[!.]*"))


def test_an_embedding_with_sparse_gradients_trains_as_a_dense_one(small):
    class Embedded(Plain):
        def __init__(self, sparse):
            super().__init__()
            self.table = nn.Embedding(small.num_nodes, FEATURES, sparse=sparse)

        def forward(self, x, edge_index):
            return super().forward(x + self.table(torch.arange(len(x), device=x.device)), edge_index)

    tables = [ff.train(small, model=partial(Embedded, flag), epochs=3).model.table for flag in (True, False)]
    assert torch.equal(tables[0].weight, tables[1].weight)


@pytest.mark.parametrize("option", [{"hidden": 8}, {"dropout": 0.1}, {"batch_size": 8}, {"preset": "cora"}])
def test_a_setting_that_could_not_reach_the_module_is_refused(small, option):
    with pytest.raises(SettingsError, match=r"custom (model cannot use it|has no preset)"):
        ff.train(small, model=Plain(), **option)


def test_the_folder_needs_the_module_and_names_no_code(small, tmp_path, capsys):
    ff.train(small, model=Plain(), epochs=2, out=tmp_path)
    assert "Plain" not in (tmp_path / "run.json").read_text()
    for call in (
        lambda: ff.predict(tmp_path, small),
        lambda: ff.load_run(tmp_path),
        lambda: ff.train(small, out=tmp_path, resume=True),
    ):
        with pytest.raises(RunFolderError, match="pass the module again as model="):
            call()
    assert main(["predict", str(tmp_path), "--out", str(tmp_path / "classes.csv")]) == 1
    assert "from Python" in capsys.readouterr().err
    assert len(ff.explain(tmp_path).history) == 2
    for data in (None, small):
        assert ff.explain(tmp_path, data, model=Plain()).confusion.equals(ff.explain(tmp_path).confusion)

    manifest = json.loads((tmp_path / "run.json").read_text())
    manifest["settings"]["model"] = "fastfagcn.nn.gcn:GCN"
    (tmp_path / "run.json").write_text(json.dumps({**manifest, "crc32": checksum_of(manifest)}))
    with pytest.raises(RunFolderError, match=r"damaged.*model must be one of"):
        ff.load_run(tmp_path)


@pytest.mark.parametrize("first", [Plain, Plain()], ids=["function", "module"])
def test_another_module_is_refused_and_changes_no_file(small, tmp_path, first):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("[!.]*.*")}

    ff.train(small, model=first, epochs=2, out=tmp_path)
    before = contents()
    with pytest.raises(RunFolderError, match=r"does not fit model.*size mismatch for conv"):
        ff.train(small, model=Plain(width=1), epochs=4, out=tmp_path, resume=True)
    with pytest.raises(RunFolderError, match=r"does not fit model.*Missing key"):
        ff.predict(tmp_path, small, model=Adaptive())
    assert contents() == before


def test_a_built_in_run_takes_no_module(small, tmp_path):
    ff.train(small, model="fagcn", epochs=1, out=tmp_path)
    with pytest.raises(RunFolderError, match="built-in fagcn: leave out model="):
        ff.predict(tmp_path, small, model=Plain())
    with pytest.raises(RunFolderError, match="cannot resume with custom"):
        ff.train(small, model=Plain(), out=tmp_path, resume=True)
