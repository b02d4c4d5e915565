"""GNN-SATA with an estimate of its sums over all pairs, from training to explaining."""

import torch

import fastfagcn as ff
from fastfagcn.data.generate import heterophilous_dataset
from fastfagcn.training import forecast
from fastfagcn.training.settings import make_settings

OPTIONS = {"model": "sata", "hidden": 8, "pairs_per_node": 16, "threshold": 0.1, "device": "cpu"}


def test_a_run_resumes_exactly_and_predicts_and_explains_with_its_draw(tmp_path):
    data = heterophilous_dataset(num_nodes=200)
    whole = ff.train(data, epochs=6, **OPTIONS)
    ff.train(data, epochs=3, out=tmp_path, **OPTIONS)
    resumed = ff.train(data, epochs=6, out=tmp_path, resume=True, device="cpu")
    assert resumed.runs[0].history == whole.runs[0].history
    assert ff.load_run(tmp_path).model.pairs_per_node == 16
    assert ff.predict(tmp_path, data).equals(ff.predict(tmp_path, data))
    assert 0 < ff.explain(tmp_path, data).added["source"].nunique() <= 16


def test_the_forecast_names_the_option_and_is_not_needed_with_it():
    exact, drawn = (make_settings({"model": "sata", "pairs_per_node": k}) for k in (None, 1024))
    assert forecast.describe_remedies(exact) == "--pairs-per-node 1024 or --no-augment"
    assert forecast.forecast(10**6, drawn, torch.device("cpu")) == []
