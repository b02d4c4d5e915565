"""A model that reads labels sees only those that it may, and works without any."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from torch.nn import functional as F

import fastfagcn as ff
from fastfagcn.cli import main
from fastfagcn.data import DataError, Dataset, DataWarning, save_dataset
from fastfagcn.data.splits import stratified_split

NODES = 200
ENGINES = [{}, {"batch_size": 50}]


def communities(seed):
    """Three classes with weak features. Most edges lie within a class, and each node has a loop."""
    random, nodes = np.random.default_rng(seed), np.arange(NODES)
    y = random.choice(3, NODES, p=[0.6, 0.3, 0.1])
    sources, targets = np.nonzero(random.random((NODES, NODES)) < np.where(y == y[:, None], 0.06, 0.004))
    edge_index = np.stack([np.r_[sources, nodes], np.r_[targets, nodes]]).astype(np.int32)
    x = (np.eye(3)[y] + random.normal(size=(NODES, 3))).astype(np.float32)
    return Dataset("communities", edge_index, NODES, x, y, splits=[stratified_split(y, 0)])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return ff.train(communities(0), model="residual", layers=2, epochs=50, out=tmp_path_factory.mktemp("run"))


def probabilities(table):
    return table.filter(like="p_").to_numpy()


@pytest.mark.parametrize("options", [{}, *({"model": "residual", **each} for each in ENGINES)])
def test_permuting_the_test_labels_changes_no_prediction(tmp_path, device, options):
    data = communities(0)
    y, test = data.y.copy(), data.splits[0].test
    y[test] = np.random.default_rng(0).permutation(y[test])
    tables = []
    for name, each in (("given", data), ("permuted", replace(data, y=y))):
        ff.train(each, epochs=4, layers=2, out=tmp_path / name, device=device, **options)
        tables.append(ff.predict(tmp_path / name, each, device=device))
    pd.testing.assert_frame_equal(*tables, check_exact=True)


@pytest.mark.parametrize("options", ENGINES)
def test_only_training_labels_are_shown_and_none_to_its_own_loss(monkeypatch, options):
    data = communities(0)
    data.x[:, 0] = np.arange(NODES)  # The features then tell which node a row is.
    shown, trained_on = [], []

    def embed(model, x, degrees, labels, real=ff.ResidualFAGCN.embed):
        nodes = x[:, 0].long()
        shown.append(set() if labels is None else set(nodes[labels >= 0].tolist()))
        model.nodes = nodes
        return real(model, x, degrees, labels)

    def classify(model, h):
        nodes, known = model.nodes[: len(h)], shown[-1]

        def note(grad):
            trained_on.append((set(nodes[grad.any(1)].tolist()), known))

        logits = F.linear(h, model.decoder.weight, model.decoder.bias)
        if logits.requires_grad:
            logits.register_hook(note)
        return logits

    monkeypatch.setattr(ff.ResidualFAGCN, "embed", embed)
    monkeypatch.setattr(ff.ResidualFAGCN, "classify", classify)
    ff.train(data, model="residual", layers=1, epochs=12, scaling="none", device="cpu", **options)
    assert set().union(*shown) == set(data.splits[0].train.tolist())
    assert all(nodes and not nodes & known for nodes, known in trained_on)
    assert {bool(known) for _, known in trained_on} == {False, True}


def test_it_predicts_a_new_graph_without_labels_and_better_with_them(trained):
    new = communities(1)
    with pytest.warns(DataWarning, match=r"not the training graph[^%]*--known-labels[^%]*$"):
        blind = ff.predict(trained.folder, new)
    half = replace(new, y=np.where(np.arange(NODES) % 2, new.y, -1), splits=[])
    informed = ff.predict(trained.folder, half, known_labels=True)
    scores = [(table["prediction"].astype(int) == new.y)[::2].mean() for table in (blind, informed)]
    assert 0.8 < scores[0] < scores[1] and "split" not in blind
    assert 0.8 < trained.comparisons()["without_labels"] <= trained.test_mean


def test_known_labels_are_matched_by_name_and_never_decide_their_own_row(trained):
    new = replace(communities(1), splits=[])
    table = ff.predict(trained.folder, new, known_labels=True)
    renamed = replace(new, y=2 - new.y, class_names=["2", "1", "0"])
    pd.testing.assert_frame_equal(ff.predict(trained.folder, renamed, known_labels=True), table)
    changed = ff.predict(trained.folder, replace(new, y=np.r_[2 - new.y[0], new.y[1:]]), known_labels=True)
    differs = (probabilities(changed) != probabilities(table)).any(1)
    assert differs.any() and not differs[0]
    in_batches = ff.predict(trained.folder, new, known_labels=True, batch_size=64)
    np.testing.assert_allclose(probabilities(in_batches), probabilities(table), atol=1e-5)
    for data, message in (
        (replace(new, y=None), "no known labels"),
        (replace(new, class_names=["0", "1", "x"]), "label 'x'"),
    ):
        with pytest.raises(DataError, match=message):
            ff.predict(trained.folder, data, known_labels=True)


@pytest.mark.filterwarnings("error")
def test_the_training_graph_is_recognised_in_any_order_and_without_its_labels(trained):
    data, order = communities(0), np.random.default_rng(0).permutation(NODES)
    edges = np.argsort(order)[data.edge_index[:, ::-1]].astype(np.int32)
    shuffled = Dataset("shuffled", edges, NODES, data.x[order], ids=order.astype(str).astype(object))
    first, second = ff.predict(trained.folder, data).iloc[order], ff.predict(trained.folder, shuffled)
    np.testing.assert_allclose(probabilities(first), probabilities(second), atol=1e-5)
    assert list(first["split"]) == list(second["split"])


@pytest.mark.parametrize("options", ENGINES)
def test_a_graph_without_features_is_learned_from_its_labels(tmp_path, options):
    data = replace(communities(0), x=None)
    result = ff.train(data, model="residual", layers=2, epochs=15 if options else 40, out=tmp_path, **options)
    right = ff.predict(tmp_path, data)["prediction"].astype(int) == data.y
    assert right[data.splits[0].test].mean() == result.test_mean > 0.85


@pytest.mark.parametrize("options", ENGINES)
def test_it_resumes_exactly_and_saves_the_model_that_it_returns(tmp_path, options):
    data, options = communities(0), {"model": "residual", "layers": 1, "device": "cpu", **options}
    straight = ff.train(data, epochs=4, **options)
    for epochs in (2, 4, 4):
        resumed = ff.train(data, epochs=epochs, out=tmp_path, resume=True, **options)
    assert resumed.runs == straight.runs
    saved = ff.load_run(tmp_path).model.state_dict()
    assert all(value.equal(saved[name]) for name, value in straight.model.state_dict().items())


def test_explain_gives_the_gates_and_the_errors(trained, tmp_path, capsys):
    data = communities(0)
    explanation, table = ff.explain(trained.folder, data), ff.predict(trained.folder, data)
    test = data.splits[0].test
    wanted = np.zeros((3, 3), int)
    np.add.at(wanted, (data.y[test], table["prediction"].astype(int)[test]), 1)
    assert np.array_equal(explanation.confusion, wanted)
    gates = explanation.edges[["layer_1", "layer_2"]].to_numpy()
    assert explanation.summary()["saturated"] == pytest.approx((abs(gates) > 0.99).mean())
    assert ff.explain(trained.folder, communities(1), known_labels=True).confusion.to_numpy().sum() == NODES
    ff.train(data, gate=False, epochs=1, out=tmp_path)
    assert ff.explain(tmp_path).edges is None


def test_explain_says_when_the_gates_are_saturated(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("fastfagcn.training.results.plots.plot_explanation", lambda explanation: {})
    data = communities(0)
    save_dataset(replace(data, x=1000 * data.x), tmp_path / "data")
    for scaling in ("none", "columns"):
        ff.train(tmp_path / "data", model="fagcn", epochs=1, scaling=scaling, out=tmp_path / scaling)
        assert main(["explain", str(tmp_path / scaling)]) == 0
        out, err = capsys.readouterr()
        assert "class \\ predicted" in out and ("gates are saturated" in err) == (scaling == "none")
